//! What sysfs knows of an adapter only by asking it. With dead firmware such a read blocks for a
//! minute, in a state that no signal ends, so a helper process makes it and nobody waits for that.

mod ethtool;
mod readings;

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

pub use self::readings::serve;
use crate::trace::{Adapter, Link, PortReading};

/// The hidden command that runs [`serve`].
pub const COMMAND: &str = "ask-adapter";
/// A sick adapter is asked about a port no more often than this, however many queues stop.
const BETWEEN_QUESTIONS: Duration = Duration::from_secs(5);
/// How long the end of a run waits for answers.
pub const GRACE: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// These two have only what memory does not tell.
    Adapter(Adapter),
    Link(Link),
    Port(PortReading),
}

/// The questions that are out, by device and port, and their answers.
pub struct Helpers {
    questions: BTreeMap<(String, Option<u32>), (Instant, JoinHandle<()>)>,
    answers: (Sender<Answer>, Receiver<Answer>),
}

impl Helpers {
    pub fn new() -> Self {
        Self {
            questions: BTreeMap::new(),
            answers: mpsc::channel(),
        }
    }

    /// Has a port's counters read, or with no port the adapter described, and does not wait for it.
    /// Tells whether it has asked.
    pub fn ask(&mut self, device: &str, port: Option<u32>) -> bool {
        let key = (device.to_owned(), port);
        let is_recent = |(at, helper): &(Instant, JoinHandle<()>)| {
            !helper.is_finished() || at.elapsed() < BETWEEN_QUESTIONS
        };
        if !self.questions.get(&key).is_some_and(is_recent)
            && let Ok(helper) = start(device, port, self.answers.0.clone())
        {
            self.questions.insert(key, (Instant::now(), helper));
            return true;
        }
        false
    }

    pub fn answers(&self) -> impl Iterator<Item = Answer> {
        self.answers.1.try_iter()
    }

    /// Waits for the questions that are out, for at most this long. Tells whether all are answered.
    pub fn await_answers(&self, patience: Duration) -> bool {
        let deadline = Instant::now() + patience;
        let is_done = || {
            self.questions
                .values()
                .all(|(_, helper)| helper.is_finished())
        };
        while !is_done() && Instant::now() < deadline {
            thread::sleep(patience.min(GRACE / 25));
        }
        is_done()
    }
}

/// The thread that passes on a helper's answers ends when it does.
fn start(device: &str, port: Option<u32>, answers: Sender<Answer>) -> io::Result<JoinHandle<()>> {
    let mut command = Command::new("/proc/self/exe");
    command
        .args([COMMAND, "--", device])
        .args(port.map(|port| port.to_string()));
    // A helper that hangs must not hold our caller's pipes open.
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    thread::Builder::new()
        .name("ask-adapter".into())
        .spawn(move || {
            let Ok(mut helper) = command.spawn() else {
                return;
            };
            let lines = helper
                .stdout
                .take()
                .into_iter()
                .flat_map(|out| BufReader::new(out).lines());
            for answer in lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
                let _ = answers.send(answer);
            }
            let _ = helper.wait();
        })
}
