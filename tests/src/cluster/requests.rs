//! The faults that a script asks the host for. `tests/rig/guest/cluster.sh` is the other side.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail};

use super::Link;

#[derive(Debug, PartialEq, Eq)]
pub enum Request {
    Link { from: usize, to: usize, link: Link },
    Cable { node: usize, is_plugged: bool },
    Mend,
}

impl FromStr for Request {
    type Err = Error;

    fn from_str(line: &str) -> Result<Self> {
        let words: Vec<_> = line.split_whitespace().collect();
        Ok(match words.as_slice() {
            ["link", from, to, state @ ..] => Self::Link {
                from: number(from)?,
                to: number(to)?,
                link: link(state)?,
            },
            [verb @ ("plug" | "pull"), node] => Self::Cable {
                node: number(node)?,
                is_plugged: *verb == "plug",
            },
            ["mend"] => Self::Mend,
            _ => bail!("a link takes two nodes and a state, and a cable one node"),
        })
    }
}

fn link(words: &[&str]) -> Result<Link> {
    Ok(match words {
        ["sound"] => Link::Sound,
        ["cut"] => Link::Cut,
        ["lossy", one_in] => Link::Lossy(number(one_in)?),
        ["slow", milliseconds] => Link::Slow(Duration::from_millis(number(milliseconds)?)),
        _ => bail!("a link is sound, cut, lossy ONE_IN or slow MILLISECONDS"),
    })
}

fn number<T: FromStr>(word: &str) -> Result<T> {
    let number = word.parse().ok();
    number.with_context(|| format!("{word} is not a number"))
}
