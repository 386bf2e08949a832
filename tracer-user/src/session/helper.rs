//! What sysfs knows of an adapter only by asking it. With dead firmware such a read blocks for a
//! minute, in a state that no signal ends, so a helper process makes it and nobody waits for that.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::target::live::clock;
use crate::target::live::sysfs::DEVICES;
use crate::target::live::sysfs::read_text;
use crate::trace::PortReading;

/// The hidden command that runs [`serve`].
pub const COMMAND: &str = "ask-adapter";
/// A sick adapter is asked about a port no more often than this, however many queues stop.
const BETWEEN_QUESTIONS: Duration = Duration::from_secs(5);
const BETWEEN_READINGS: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// The device, and its firmware and board.
    Versions(String, [Option<String>; 2]),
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

    /// Has `port` read twice, or with no port the adapter's versions, and does not wait for it.
    pub fn ask(&mut self, device: &str, port: Option<u32>) {
        let key = (device.to_owned(), port);
        let is_recent = |(at, helper): &(Instant, JoinHandle<()>)| {
            !helper.is_finished() || at.elapsed() < BETWEEN_QUESTIONS
        };
        if !self.questions.get(&key).is_some_and(is_recent)
            && let Ok(helper) = start(device, port, self.answers.0.clone())
        {
            self.questions.insert(key, (Instant::now(), helper));
        }
    }

    pub fn answers(&self) -> impl Iterator<Item = Answer> {
        self.answers.1.try_iter()
    }

    /// Whether a port's reading may still come.
    pub fn await_ports(&self) -> bool {
        let mut questions = self.questions.iter();
        questions.any(|((_, port), (_, helper))| port.is_some() && !helper.is_finished())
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

/// The helper's side.
pub fn serve(device: &str, port: Option<u32>) -> io::Result<()> {
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    let directory = Path::new(DEVICES).join(device);
    let device = device.to_owned();
    let answer = |answer| writeln!(io::stdout(), "{}", serde_json::to_string(&answer)?);
    let Some(port) = port else {
        let versions = ["fw_ver", "board_id"].map(|name| read_text(directory.join(name)));
        return answer(Answer::Versions(device, versions));
    };
    let read = |name| read_text(directory.join(format!("ports/{port}/{name}")));
    let counter = |name| read(name)?.parse().ok();
    // It reads as "4: ACTIVE".
    let state = read("state").and_then(|text| Some(text.rsplit(' ').next()?.to_owned()));
    for pause in [Duration::ZERO, BETWEEN_READINGS] {
        thread::sleep(pause);
        answer(Answer::Port(PortReading {
            port_xmit_wait: counter("counters/port_xmit_wait"),
            port_xmit_data: counter("counters/port_xmit_data"),
            t: clock::now(),
            device: device.clone(),
            port,
            state: state.clone(),
        }))?;
    }
    Ok(())
}
