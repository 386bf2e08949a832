//! RDMA modules that do not load, because they were built for another driver stack.

use crate::diagnosis::explanation::{AdapterRole::*, Confidence::*};
use crate::diagnosis::reading::Reading;
use crate::matching::rule::{Rule, echo, event};
use crate::terms::Kind::*;
use crate::terms::{Fact, codes};

/// A format for a module's complaint about a symbol of the RDMA core or of an adapter's driver.
macro_rules! about_symbol {
    ($complaint:literal) => {
        concat!(
            r"\b{module=\w+}: ",
            $complaint,
            r" {function=_*(ib|rdma|iw|mlx[45]|uverbs|backport)_\w+}"
        )
    };
}

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    echo(ModuleLoadFailed, "disagrees", about_symbol!("disagrees about version of symbol")),
    event(ModuleLoadFailed, "Unknown~symbol", concat!(about_symbol!("Unknown symbol"), r"( \(err {errno:d}\))?")),
];

pub fn load_failed(reading: &mut Reading) {
    reading.say("the module {module*} did not load: it does not fit the RDMA modules that are loaded, at {function}[, error {error}]");
    reading.blame(Victim, Likely);
    reading.derive(Fact::LookAt, "the modules' builds");
    reading.note("The module was built against another driver stack than the one in use: the kernel's own in place of a vendor's OFED, or the reverse, or that of another kernel. The adapter is not at fault.");
    let lacks_symbol = reading.facts.errno() != Some(codes::EINVAL);
    if lacks_symbol
        && reading
            .facts
            .texts(Fact::Function)
            .any(|symbol| symbol.contains("peer_memory"))
    {
        reading.note("The kernel's own RDMA core has no interface for peer memory. That needs a vendor's OFED; without it, use DMA-BUF.");
    }
    reading.suggest("See where the two come from. A vendor's are under updates or extra: modinfo -n {module} ib_core");
    reading.suggest_disruptive("Rebuild the module against the stack in use, or install the vendor's build of it. If an old module is in the initramfs, rebuild that too.");
}
