//! What has been counted for a queue.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};

/// A queue's counts since qptrace attached. A count is `None` if nothing counted it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub send: SendCounts,
    pub recv: Completions,
    /// Failed completions that neither side counts, as the driver does not show whose they are.
    #[serde(default)]
    pub errors_of_unknown_side: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SendCounts {
    pub posted: Option<u64>,
    pub signaled: Option<u64>,
    pub post_errors: Option<u64>,
    /// The number of failed calls for each errno, by its name.
    pub post_errnos: BTreeMap<String, u64>,
    /// True if the failures were concluded from a full ring, and not read from the call's result.
    pub post_errors_inferred: Option<bool>,
    #[serde(flatten)]
    pub completions: Completions,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Completions {
    pub completed: Option<u64>,
    pub completion_errors: Option<u64>,
    /// The number of errors for each status, by its name.
    pub error_statuses: BTreeMap<String, u64>,
}

/// [`Counts`] in the form that a sample holds. Every queue that moves gets a sample in each pass, so
/// the usual case is kept small: with no probe, only two counts are known.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Counts")]
pub enum PackedCounts {
    OfRings {
        posted: Option<u64>,
        received: Option<u64>,
    },
    Probed(Box<Counts>),
}

impl Default for PackedCounts {
    fn default() -> Self {
        Self::OfRings {
            posted: None,
            received: None,
        }
    }
}

impl From<Counts> for PackedCounts {
    fn from(counts: Counts) -> Self {
        let short = Self::OfRings {
            posted: counts.send.posted,
            received: counts.recv.completed,
        };
        // Only a probe counts signaled requests, so the first test spares most of the comparisons.
        if counts.send.signaled.is_none() && *short.unpack() == counts {
            short
        } else {
            Self::Probed(Box::new(counts))
        }
    }
}

impl PackedCounts {
    pub fn unpack(&self) -> Cow<'_, Counts> {
        match *self {
            Self::Probed(ref counts) => Cow::Borrowed(counts),
            Self::OfRings { posted, received } => {
                let mut counts = Counts::default();
                counts.send.posted = posted;
                counts.recv.completed = received;
                Cow::Owned(counts)
            }
        }
    }

    pub fn posted(&self) -> Option<u64> {
        match self {
            Self::OfRings { posted, .. } => *posted,
            Self::Probed(counts) => counts.send.posted,
        }
    }

    pub fn failed_sends(&self) -> Option<u64> {
        match self {
            Self::OfRings { .. } => None,
            Self::Probed(counts) => counts.send.completions.completion_errors,
        }
    }

    pub(super) fn is_unknown(&self) -> bool {
        *self == Self::default()
    }
}

/// Counts that come from rings alone are written without a null for each of the other counts.
impl Serialize for PackedCounts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        /// The format requires the tables of errors, even when they are empty.
        #[derive(Default, Serialize)]
        struct Empty {}
        #[derive(Default, Serialize)]
        struct Send {
            posted: Option<u64>,
            post_errnos: Empty,
            error_statuses: Empty,
        }
        #[derive(Default, Serialize)]
        struct Recv {
            completed: Option<u64>,
            error_statuses: Empty,
        }
        #[derive(Default, Serialize)]
        struct OfRings {
            send: Send,
            recv: Recv,
        }
        match *self {
            Self::Probed(ref counts) => counts.serialize(serializer),
            Self::OfRings { posted, received } => {
                let mut short = OfRings::default();
                short.send.posted = posted;
                short.recv.completed = received;
                short.serialize(serializer)
            }
        }
    }
}
