//! Puts the lines of one boot on one time axis, whichever clocks they show.

use crate::framing::{DAY, Stamp};

/// CPUs print slightly out of order. Uptime that falls by more than this, and by half, is a reboot.
const REORDERING_S: f64 = 10.0;
/// A fall of this much is a reboot, however long the node had been up.
const REBOOT_FALL_S: f64 = 600.0;
/// A date that falls by this much has passed New Year.
const NEW_YEAR_FALL_S: f64 = 300.0 * DAY;

#[derive(Clone, Copy, Default)]
pub struct Clock {
    /// The latest line's place on the axis, in seconds. Only differences mean anything.
    now: f64,
    /// What to add to each clock to get the axis.
    uptime_offset: Option<f64>,
    wall_offset: Option<f64>,
    last_uptime: Option<f64>,
    /// How many times `dmesg -H` has given a minute without its seconds.
    minutes: u32,
}

/// When a message was printed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    /// The place on the boot's axis, in seconds.
    pub at: f64,
    /// False if the line shows no time, and `at` is that of the line before.
    pub is_measured: bool,
    pub uptime: Option<f64>,
    pub wall: Option<f64>,
    /// The clock's count of minutes at that time.
    minutes: u32,
}

impl Moment {
    /// By how many seconds the time between two moments may be wrong.
    pub fn doubt(&self, other: &Self) -> f64 {
        if self.minutes == other.minutes {
            0.0
        } else {
            60.0
        }
    }
}

impl Clock {
    pub fn shows_reboot(&self, stamp: &Stamp) -> bool {
        let (Some(last), Some(uptime)) = (self.last_uptime, stamp.uptime) else {
            return false;
        };
        let fall = last - uptime;
        fall > REBOOT_FALL_S || fall > REORDERING_S && uptime < last / 2.0
    }

    /// Moves the clock on to a line's time.
    pub fn read(&mut self, stamp: &Stamp) -> Moment {
        if stamp.minute.is_some() {
            self.minutes = self.minutes.wrapping_add(1);
        }
        let mut is_measured = true;
        if let Some(uptime) = stamp.uptime {
            self.follow_uptime(uptime, stamp.wall);
        } else if let Some(wall) = stamp.wall {
            self.now = self.place_of_wall_time(wall);
        } else if let Some(minute) = stamp.minute {
            // A minute has lost its seconds, and must not take the time back.
            self.now = self.now.max(self.place_of_wall_time(minute));
        } else if let Some(delta) = stamp.delta {
            self.now += delta;
        } else {
            is_measured = false;
        }
        Moment {
            at: self.now,
            is_measured,
            uptime: stamp.uptime,
            wall: stamp.wall,
            minutes: self.minutes,
        }
    }

    fn follow_uptime(&mut self, uptime: f64, wall: Option<f64>) {
        if let Some(offset) = self.uptime_offset {
            self.now = uptime + offset;
        } else {
            // The first uptime is put on the axis by its wall time, if earlier lines had one too.
            if let (Some(wall), Some(offset)) = (wall, self.wall_offset) {
                self.now = wall + offset;
            }
            self.uptime_offset = Some(self.now - uptime);
        }
        if let Some(wall) = wall {
            self.wall_offset = Some(self.now - wall);
        }
        self.last_uptime = Some(uptime);
    }

    fn place_of_wall_time(&mut self, wall: f64) -> f64 {
        let offset = self.wall_offset.get_or_insert(self.now - wall);
        if self.now - (wall + *offset) > NEW_YEAR_FALL_S {
            *offset += 366.0 * DAY;
        }
        wall + *offset
    }
}
