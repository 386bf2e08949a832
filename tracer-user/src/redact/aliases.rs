//! Gives out aliases such as `host-1`. They are numbered in order of appearance, because a hash of
//! an address could be undone by trial.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

/// Beyond this many values of a kind, the rest share one alias.
const LIMIT: usize = 1 << 16;

/// What an alias stands for. The kind is the alias's first word.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    Host,
    #[strum(serialize = "addr")]
    Address,
    #[strum(serialize = "dev")]
    Device,
    File,
    Task,
    Text,
}

/// The number that each value has been given, by kind.
#[derive(Default)]
pub struct Aliases(BTreeMap<Kind, BTreeMap<String, usize>>);

impl Aliases {
    /// Returns the alias of `value`, which must be in its canonical spelling.
    pub fn of(&mut self, kind: Kind, value: &str) -> String {
        let numbers = self.0.entry(kind).or_default();
        let next = numbers.len() + 1;
        if next > LIMIT && !numbers.contains_key(value) {
            return format!("{kind}-other");
        }
        let number = numbers.entry(value.to_owned()).or_insert(next);
        format!("{kind}-{number}")
    }

    /// Returns an address's alias if `value` is an IP address, and otherwise an alias of `kind`. So
    /// an address has the same alias in every spelling and in every field.
    pub fn address_or(&mut self, kind: Kind, value: &str) -> String {
        let address = value
            .parse()
            .or_else(|_| value.parse().map(|socket: SocketAddr| socket.ip()));
        match address.as_ref().map(IpAddr::to_canonical) {
            Ok(address) => self.of(Kind::Address, &address.to_string()),
            Err(_) => self.of(kind, &value.to_lowercase()),
        }
    }

    /// Returns the alias of `name`, if it has already been seen as a host or a device.
    pub fn of_known_name(&self, name: &str) -> Option<String> {
        [Kind::Host, Kind::Device].into_iter().find_map(|kind| {
            let number = self.0.get(&kind)?.get(&name.to_lowercase())?;
            Some(format!("{kind}-{number}"))
        })
    }
}
