//! The kernel's log, as `/dev/kmsg` gives it.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;

use crate::trace::{BootTime, Record};

pub struct Kmsg(File);

impl Kmsg {
    /// Starts at the oldest message that the kernel still holds.
    pub fn open() -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_NONBLOCK);
        options.open("/dev/kmsg").map(Self)
    }

    /// Appends up to `limit` messages, so that a flood cannot hold up the caller.
    pub fn read_into(&mut self, records: &mut Vec<Record>, limit: usize) {
        let mut buffer = [0; 8192];
        for _ in 0..limit {
            match self.read(&mut buffer) {
                Ok(0) => break,
                Ok(len) => records.extend(parse(&String::from_utf8_lossy(&buffer[..len]))),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(_) => break,
            }
        }
    }
}

/// Gives one entry at a time, and ends where the kernel has no more for now.
impl Read for Kmsg {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
            // Messages were overwritten before we got to them; the next read goes on after.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                Err(io::ErrorKind::Interrupted.into())
            }
            other => other,
        }
    }
}

/// An entry reads `priority,sequence,microseconds,flags;text`, with properties on further lines.
fn parse(entry: &str) -> Option<Record> {
    let (prefix, text) = entry.lines().next()?.split_once(';')?;
    let mut numbers = prefix.split(',').map(|number| number.parse::<u64>().ok());
    let (priority, microseconds) = (numbers.next()??, numbers.nth(1)??);
    Some(Record::KernelMessage {
        t: BootTime(microseconds.checked_mul(1000)?),
        level: (priority % 8) as u8,
        text: text.replace("\\x09", "\t").replace("\\x0a", "\n"),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn an_entry_keeps_its_time_level_and_text(priority in 0..192u64, micros in 0..1u64 << 50, text in "[ -\\[]*") {
            let entry = format!("{priority},17,{micros},-,caller=T1;{text}\n SUBSYSTEM=pci\n");
            let (t, level) = (BootTime(micros * 1000), priority as u8 % 8);
            prop_assert_eq!(parse(&entry), Some(Record::KernelMessage { t, level, text }));
        }
    }
}
