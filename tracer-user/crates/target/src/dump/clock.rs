//! A dumped kernel's clocks, as they stood at its last tick.

use std::time::Duration;

use anyhow::{Result, ensure};
use qptrace_trace::BootTime;

use super::DAMAGED;
use crate::btf::Btf;
use crate::layout::offsets;
use crate::{Jiffies, KernelAddress, KernelMemory};

offsets! {
    struct ClockFields in "vmlinux" {
        whole: "timekeeper.tkr_mono.base",
        part: "timekeeper.tkr_mono.xtime_nsec",
        part_shift: "timekeeper.tkr_mono.shift",
        wall_offset: "timekeeper.offs_real",
        jiffy: "clocksource.mult",
        jiffy_shift: "clocksource.shift",
    }
    optional {
        /// Linux 6.13 and later have this member.
        keeper: "tk_data.timekeeper",
    }
}

pub const SYMBOLS: [&str; 5] = [
    "jiffies_64",
    "clocksource_jiffies",
    "shadow_timekeeper",
    "tk_core",
    "timekeeper_data",
];

#[derive(Clone, Copy, Default)]
pub struct Clock {
    pub jiffies: Jiffies,
    pub wall_offset_ns: i64,
}

impl Clock {
    pub fn read(
        memory: &dyn KernelMemory,
        btf: &Btf,
        symbol: impl Fn(&str) -> Result<KernelAddress>,
    ) -> Result<Self> {
        let fields = ClockFields::resolve(&btf.layout(ClockFields::FIELDS.paths(), false))?;
        let keeper = match fields.keeper {
            Some(keeper) => symbol("tk_core").or_else(|_| symbol("timekeeper_data"))? + keeper,
            // The timekeeper itself is in a struct that has no name, so its shadow copy is read.
            None => symbol("shadow_timekeeper")?,
        };
        let [whole, part, part_shift, wall_offset] = memory.fields(
            keeper,
            [
                fields.whole,
                fields.part,
                fields.part_shift,
                fields.wall_offset,
            ],
        )?;
        let [jiffy, jiffy_shift] = memory.fields(
            symbol("clocksource_jiffies")?,
            [fields.jiffy, fields.jiffy_shift],
        )?;
        let jiffy = jiffy.unbounded_shr(jiffy_shift as u32);
        let now = whole.saturating_add(part.unbounded_shr(part_shift as u32));
        let possible_jiffies = &memory.platform().arch.dumps.jiffy_nanoseconds;
        ensure!(possible_jiffies.contains(&jiffy) && now >> 62 == 0, DAMAGED);
        Ok(Self {
            jiffies: Jiffies {
                jiffies: u32::from_le_bytes(memory.array(symbol("jiffies_64")?)?),
                at: BootTime(now),
                length: Duration::from_nanos(jiffy),
            },
            wall_offset_ns: wall_offset.cast_signed(),
        })
    }
}
