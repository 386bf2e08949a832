//! Joins an index with a replay of what is left of its trace. Neither hides what the other shows.

use qptrace_trace::BootTime;

use super::{Digest, Part};
use crate::incident::GAP_ON_ONE_NODE;

impl Digest {
    /// A replay that begins here sees all that was still going on when this index was written, from
    /// its start, and so tells it as a replay of the whole run would.
    pub fn settled_until(&self) -> BootTime {
        let open = self
            .parts
            .iter()
            .filter(|part| part.is_ongoing || part.admits(self.last_pass));
        let earliest = open
            .map(|part| part.since)
            .fold(self.last_pass, BootTime::min);
        BootTime(earliest.0.saturating_sub(GAP_ON_ONE_NODE.as_nanos() as u64))
    }

    /// Adds to this index what a replay of its trace has found.
    pub fn merged_with(mut self, replay: Self) -> Self {
        if replay.last_pass >= self.last_pass {
            // The replay knows what became of the reasons that still held.
            self.blindness.retain(|blindness| blindness.is_over);
            self.wall_offset_ns = replay.wall_offset_ns;
        }
        for blindness in replay.blindness {
            if !self.blindness.iter().any(|known| known.is_like(&blindness)) {
                self.blindness.push(blindness);
            }
        }
        for part in replay.parts {
            match self.place_of_same_incident(&part) {
                Some(place) => self.parts[place].take_in(part),
                None => self.parts.push(part),
            }
        }
        self.scopes.extend(replay.scopes);
        self.first_pass = self.first_pass.min(replay.first_pass);
        self.last_pass = self.last_pass.max(replay.last_pass);
        self.ended_cleanly |= replay.ended_cleanly;
        self.is_growing = replay.is_growing;
        self.holes = replay.holes;
        self.parts_left_out = self.parts_left_out.max(replay.parts_left_out);
        self
    }

    /// After a hole, a finding that has gone on seems to begin anew.
    fn place_of_same_incident(&self, part: &Part) -> Option<usize> {
        let goes_on = |known: &Part| {
            (known.since..=known.until).contains(&part.since) && part.since <= self.last_pass
        };
        let near = self
            .parts
            .iter()
            .rposition(|known| known.admits(part.since));
        near.or_else(|| self.parts.iter().rposition(goes_on))
    }
}

impl Part {
    fn take_in(&mut self, replayed: Self) {
        let has_all = replayed.since <= self.since
            && replayed.until >= self.until
            && replayed.findings >= self.findings;
        if self.admits(replayed.since) {
            self.last_onset = self.last_onset.max(replayed.last_onset);
        }
        if replayed.until >= self.until {
            self.until = replayed.until;
            self.is_ongoing = replayed.is_ongoing;
        }
        self.since = self.since.min(replayed.since);
        self.findings = self.findings.max(replayed.findings);
        // A replay that lacks evidence may judge a finding to be less severe than it was.
        let gravest = replayed.entries.first().map(|entry| entry.scope.as_str());
        if has_all && gravest == self.entries.first().map(|entry| entry.scope.as_str()) {
            self.entries = replayed.entries;
        } else {
            for entry in replayed.entries {
                let is_known = self.entries.iter().any(|known| {
                    known.verdict == entry.verdict
                        && known.device == entry.device
                        && known.lqpn == entry.lqpn
                });
                if !is_known {
                    self.add_entry(entry);
                }
            }
        }
        for spell in replayed.spells {
            self.add_spell(spell);
        }
    }
}
