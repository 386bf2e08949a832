//! What sysfs knows of an adapter only by asking it. With dead firmware such a read blocks for a
//! minute, in a state that no signal ends, so a helper process makes it and nobody waits for that.

use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::Sender;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use super::sysfs::DEVICES;
use crate::target::live::clock;
use crate::target::modules::read_text;
use crate::trace::PortReading;

/// The hidden command that runs [`serve`].
pub const COMMAND: &str = "ask-adapter";
const BETWEEN_READINGS: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Versions {
        device: String,
        firmware: Option<String>,
        board: Option<String>,
    },
    Port(PortReading),
}

/// Starts a helper that reads `port` twice, or with no port the adapter's versions. The thread
/// that passes on its answers ends when it does.
pub fn ask(device: &str, port: Option<u32>, answers: Sender<Answer>) -> io::Result<JoinHandle<()>> {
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
        let [firmware, board] = ["fw_ver", "board_id"].map(|name| read_text(directory.join(name)));
        return answer(Answer::Versions {
            device,
            firmware,
            board,
        });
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
