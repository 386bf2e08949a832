//! The targets, and whether this run met them.

use anyhow::{Result, ensure};

#[derive(Default)]
pub struct Targets(Vec<Target>);

struct Target {
    what: String,
    measured: f64,
    limit: f64,
    /// The goal is below the limit where the limit only keeps the figure from getting worse.
    goal: f64,
}

impl Target {
    fn is_met(&self) -> bool {
        self.measured <= self.limit
    }
}

impl Targets {
    pub fn at_most(&mut self, limit: f64, what: &str, measured: f64) {
        self.on_the_way([limit, limit], what, measured);
    }

    /// Adds a target whose goal lies below the floor that docs/performance.md shows.
    pub fn on_the_way(&mut self, [goal, limit]: [f64; 2], what: &str, measured: f64) {
        self.0.push(Target {
            what: what.to_owned(),
            measured,
            limit,
            goal,
        });
    }

    /// Prints all targets, and fails if any was missed.
    pub fn conclude(self) -> Result<()> {
        println!("\n{:<62}{:>9}{:>9}", "target", "measured", "at most");
        for target in &self.0 {
            let verdict = if !target.is_met() {
                "MISSED".to_owned()
            } else if target.measured > target.goal {
                format!("held, but SHORT of the goal of {}", target.goal)
            } else {
                "met".to_owned()
            };
            println!(
                "{:<62}{:>9.2}{:>9}  {verdict}",
                target.what, target.measured, target.limit
            );
        }
        let missed = self.0.iter().filter(|target| !target.is_met()).count();
        ensure!(missed == 0, "missed {missed} of {} targets", self.0.len());
        Ok(())
    }
}
