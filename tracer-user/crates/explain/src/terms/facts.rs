//! The values that a message or an event carries.

use std::fmt;

use serde::ser::{Serialize, SerializeMap, Serializer};

use super::{Fact, codes};

/// A fact keeps this many of its values: the first ones.
const MAX_VALUES: usize = 16;

/// Takes the name of a fact and its text, and gives what to show instead.
pub type Mask<'a> = &'a mut dyn FnMut(&str, &str) -> String;

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[serde(untagged)]
pub enum Value {
    Number(i64),
    /// Hexadecimal values stay as they were printed, so that people can search for them.
    Text(String),
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Number(number)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(out),
            Self::Text(text) => text.fmt(out),
        }
    }
}

/// Distinct values, in the order in which they were met. A fact is listed once for each value.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts(Vec<(Fact, Value)>);

impl Facts {
    pub fn add(&mut self, fact: Fact, value: impl Into<Value>) {
        let value = value.into();
        if self.has_room_for(fact, &value) {
            self.0.push((fact, value));
        }
    }

    fn has_room_for(&self, fact: Fact, value: &Value) -> bool {
        self.all(fact).all(|known| known != value) && !self.is_full(fact)
    }

    pub fn is_full(&self, fact: Fact) -> bool {
        self.all(fact).count() >= MAX_VALUES
    }

    pub fn merge(&mut self, other: &Self) {
        for (fact, value) in other.iter() {
            if self.has_room_for(fact, value) {
                self.0.push((fact, value.clone()));
            }
        }
    }

    /// Like [`Self::merge`], with no copies.
    pub fn append(&mut self, other: Self) {
        if self.0.is_empty() {
            *self = other;
            return;
        }
        for (fact, value) in other.0 {
            self.add(fact, value);
        }
    }

    /// Takes the first value of `fact` from `other`, unless the fact already has a value here.
    pub fn adopt(&mut self, fact: Fact, other: &Self) {
        if !self.has(fact)
            && let Some(value) = other.get(fact)
        {
            self.0.push((fact, value.clone()));
        }
    }

    /// Adopts every fact of `other`.
    pub fn adopt_all(&mut self, other: &Self) {
        for (fact, _) in other.iter() {
            self.adopt(fact, other);
        }
    }

    pub fn remove(&mut self, fact: Fact) {
        self.0.retain(|(known, _)| *known != fact);
    }

    pub fn iter(&self) -> impl Iterator<Item = (Fact, &Value)> {
        self.0.iter().map(|(fact, value)| (*fact, value))
    }

    /// Replaces each text by what `mask` gives for it. Numbers stay.
    pub fn mask(&mut self, mask: Mask) {
        for (fact, value) in &mut self.0 {
            if let Value::Text(text) = value {
                *text = mask(fact.name(), text);
            }
        }
    }

    pub fn all(&self, fact: Fact) -> impl Iterator<Item = &Value> {
        self.iter()
            .filter(move |(known, _)| *known == fact)
            .map(|(_, value)| value)
    }

    /// The first value of `fact`.
    pub fn get(&self, fact: Fact) -> Option<&Value> {
        self.all(fact).next()
    }

    pub fn has(&self, fact: Fact) -> bool {
        self.get(fact).is_some()
    }

    pub fn has_any(&self, facts: &[Fact]) -> bool {
        self.iter().any(|(fact, _)| facts.contains(&fact))
    }

    pub fn texts(&self, fact: Fact) -> impl Iterator<Item = &str> {
        self.all(fact).filter_map(|value| match value {
            Value::Text(text) => Some(text.as_str()),
            Value::Number(_) => None,
        })
    }

    pub fn text(&self, fact: Fact) -> Option<&str> {
        self.texts(fact).next()
    }

    /// Whether any value of `fact` is this text.
    pub fn is(&self, fact: Fact, text: &str) -> bool {
        self.texts(fact).any(|value| value == text)
    }

    /// The first value, whether it was printed in decimal or in hexadecimal.
    pub fn number(&self, fact: Fact) -> Option<i64> {
        match self.get(fact)? {
            Value::Number(number) => Some(*number),
            Value::Text(text) => i64::from_str_radix(text.trim_start_matches("0x"), 16).ok(),
        }
    }

    /// The errno with the kernel's sign, from its number or its words. Programs print it as positive.
    pub fn errno(&self) -> Option<i64> {
        match self.number(Fact::Errno) {
            Some(errno) => Some(-errno.saturating_abs()),
            None => codes::errno_of_text(self.text(Fact::ErrorText)?),
        }
    }

    /// Whether both sides have one of the `compared` facts, with different first values.
    pub fn contradicts(&self, other: &Self, compared: &[Fact]) -> bool {
        let differs = |fact: Fact| match (self.get(fact), other.get(fact)) {
            (Some(Value::Text(ours)), Some(Value::Text(theirs))) if fact == Fact::Pci => {
                pci_slot(ours) != pci_slot(theirs)
            }
            (Some(ours), Some(theirs)) => ours != theirs,
            _ => false,
        };
        other
            .iter()
            .any(|(fact, _)| compared.contains(&fact) && differs(fact))
    }
}

/// A card's address: without the function, and without the domain that most machines have.
pub fn pci_slot(address: &str) -> &str {
    let slot = address
        .rsplit_once('.')
        .map_or(address, |(slot, _function)| slot);
    slot.strip_prefix("0000:").unwrap_or(slot)
}

impl fmt::Display for Facts {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let pairs: Vec<_> = self
            .iter()
            .map(|(fact, value)| format!("{}={value}", fact.name()))
            .collect();
        pairs.join(" ").fmt(out)
    }
}

impl Serialize for Facts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        let mut written = Vec::new();
        for (fact, first) in self.iter() {
            if written.contains(&fact) {
                continue;
            }
            written.push(fact);
            let values: Vec<_> = self.all(fact).collect();
            if let Some(plural) = fact.plural() {
                map.serialize_entry(fact.name(), first)?;
                map.serialize_entry(plural, &values)?;
            } else if values.len() == 1 {
                map.serialize_entry(fact.name(), first)?;
            } else {
                map.serialize_entry(fact.name(), &values)?;
            }
        }
        map.end()
    }
}
