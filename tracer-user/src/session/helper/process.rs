//! Starts a helper process, and relays what it prints. A thread does all the waiting.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread;

use super::{COMMAND, Line, Request};

pub struct Process {
    /// The sender goes when the helper has ended.
    lines: Receiver<Line>,
    received: Vec<Line>,
    has_ended: bool,
}

impl Process {
    /// `name` only shows in `ps`, so that an operator sees what a stuck helper waits for. If the
    /// thread or the process cannot be started, the helper ends with no answer.
    pub fn start(name: &str, request: Request) -> Self {
        let (sender, lines) = mpsc::channel();
        let name = name.to_owned();
        let _ = thread::Builder::new().name(COMMAND.into()).spawn(move || {
            if let Err(error) = relay(&name, &request, &sender) {
                log::debug!("cannot start a helper for {name}: {error}");
            }
        });
        Self::of_lines(lines)
    }

    pub fn of_lines(lines: Receiver<Line>) -> Self {
        Self {
            lines,
            received: Vec::new(),
            has_ended: false,
        }
    }

    /// Collects what the helper has printed so far, and notices if it has ended.
    pub fn receive(&mut self) {
        loop {
            match self.lines.try_recv() {
                Ok(line) => self.received.push(line),
                Err(error) => {
                    self.has_ended = error == TryRecvError::Disconnected;
                    return;
                }
            }
        }
    }

    pub fn take_lines(&mut self) -> Vec<Line> {
        self.receive();
        std::mem::take(&mut self.received)
    }

    /// True if the helper had ended when its lines were last collected.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }
}

/// Returns when the helper has ended.
fn relay(name: &str, request: &Request, lines: &Sender<Line>) -> io::Result<()> {
    let request = serde_json::to_vec(request)?;
    // A helper that hangs must not hold our caller's pipes open, so it inherits none.
    let mut helper = Command::new("/proc/self/exe")
        .args([COMMAND, "--", name])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    if let Some(mut input) = helper.stdin.take() {
        // A helper that cannot read its request ends with no answer.
        let _ = input.write_all(&request);
    }
    if let Some(output) = helper.stdout.take() {
        let texts = BufReader::new(output).lines();
        for line in texts.map_while(|text| serde_json::from_str(&text.ok()?).ok()) {
            // The sampler's thread must not log this, as standard error may block.
            if let Line::Failure(reason) = &line {
                log::debug!("{name}: {reason}");
            }
            let _ = lines.send(line);
        }
    }
    helper.wait()?;
    Ok(())
}
