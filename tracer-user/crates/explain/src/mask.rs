//! Leaves nothing of a log but the values that were parsed from it, each as a caller's mask has it.
//!
//! This happens before any sentence is written, so no sentence can hold what the mask took out.

use std::collections::HashSet;
use std::sync::LazyLock;

use crate::events::{EventLog, Occurrence, StackFormats};
use crate::matching::Matcher;
use crate::terms::{Facts, Kind, Mask, codes, device};
use crate::{families, framing};

/// Stands for a line from which nothing was parsed.
pub const WITHHELD: &str = "(withheld)";

/// What drivers and libraries print where a format has a placeholder.
const PRINTED_WORDS: &str = "\
    a abort access allocate asm assertion async attempted bad budget buffer bus cable command \
    completion connection consumer context corrected crc critical data defined device ecc eeprom \
    enforce eq exceeded exception fastreg fatal ffser firmware for found frmr fs hang hardware \
    hung i2c id identifier idle in init input internal interrupt invalid irisc is kill layer \
    length limits link list local localinv long low maltlp memreg memory mlnx module mount mr \
    no non not nmi number of operation or out output packet parameter part physical power present \
    pte range read ready recv reg request reset resource resources responding root rxerr send \
    service set shorted softlockup stale state stuck supported system tasks temperature timeout \
    to too transaction unable uncorrectable uncorrected unknown unrecognized vfs write \
    argument cannot denied fence modify permission permitted qp receiver remote timed \
    destination destroy during key lkey pair ready unreachable unresponsive ahci hns3 bnxt_en e1000e ena i40e ice igb igc ixgbe nvme r8125 r8169 tg3 virtio_net xhci_hcd \
    jan feb mar apr may jun jul aug sep oct nov dec mon tue wed thu fri sat sun";

fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
}

/// Whether all the words of a text are in qptrace's tables, so that none can be a site's name.
pub fn is_known_phrase(text: &str) -> bool {
    static KNOWN: LazyLock<HashSet<String>> = LazyLock::new(|| {
        let formats = families::rules().flat_map(|rule| {
            rule.implies
                .into_iter()
                .flatten()
                .map(|(_, value)| value)
                .chain([rule.format])
        });
        let decoded = (0..32).flat_map(|code| {
            [codes::wc_status, codes::ib_event, codes::cm_reject].map(|table| table(code))
        });
        formats
            .chain(decoded.flatten())
            .chain(codes::WC_STATUS_NAMES.iter().map(|(_, name)| *name))
            .chain(device::RDMA_DRIVERS)
            .chain([PRINTED_WORDS, "missing interrupt"])
            .flat_map(words)
            // Numbers could spell an address.
            .filter(|word| word.contains(char::is_alphabetic))
            .collect()
    });
    words(text).all(|word| KNOWN.contains(&word))
}

/// Keeps only the words of a time. A time is shown as it was written, which may have been beside anything.
fn only_time(text: &str) -> String {
    let is_time = |word: &&str| {
        let is_day_or_month = word.len() == 3 && is_known_phrase(word);
        // Several dots could be an IP address.
        let is_figure = word.matches('.').count() <= 1
            && word
                .bytes()
                .all(|byte| byte.is_ascii_digit() || b"-+:.,/TZ".contains(&byte));
        is_day_or_month || is_figure
    };
    let kept: Vec<_> = text.split(' ').filter(is_time).collect();
    kept.join(" ")
}

/// Turns single kernel messages into their fields.
pub struct LineMasker {
    matcher: Matcher,
    stack_formats: StackFormats,
}

impl Default for LineMasker {
    fn default() -> Self {
        Self {
            matcher: families::matcher(),
            stack_formats: StackFormats::new(),
        }
    }
}

impl LineMasker {
    /// The kind of a message and its masked facts, to be shown in the message's place.
    pub fn fields(&mut self, line: &str, mask: Mask) -> String {
        let (label, mut facts) = self.parse(&framing::clean(line.as_bytes()));
        facts.mask(mask);
        format!("{label} {facts}").trim_end().to_owned()
    }

    fn parse(&mut self, text: &str) -> (&'static str, Facts) {
        let found = self.matcher.find(text);
        if let Some(found) = &found
            && found.is_specific()
        {
            let label = found.rule.action.kind().map_or("message", Kind::name);
            return (label, found.facts.clone());
        }
        if let Some(location) = self.stack_formats.location_in(text) {
            return ("frame", location);
        }
        (
            WITHHELD,
            found.map(|found| found.facts.clone()).unwrap_or_default(),
        )
    }

    fn mask_occurrence(&mut self, seen: &mut Occurrence, mask: Mask) {
        // Every field is named, so that a new field cannot be forgotten here.
        let Occurrence {
            text,
            wall_text,
            boot: _,
            input: _,
            line: _,
            moment: _,
            times: _,
            wait_s: _,
            is_quoted: _,
            is_kernels: _,
            rank: _,
        } = seen;
        *text = self.fields(text, mask);
        *wall_text = wall_text.as_deref().map(only_time);
    }

    pub(crate) fn mask_log(&mut self, log: &mut EventLog, mask: Mask) {
        for boot in &mut log.hosts.boots {
            boot.mask(mask);
        }
        log.ranks.mask(mask);
        for event in &mut log.table.events {
            event.facts.mask(mask);
            self.mask_occurrence(&mut event.first, mask);
        }
        for unknown in log.unknown.all_lines() {
            self.mask_occurrence(unknown, mask);
        }
    }
}
