//! An Ethernet switch between the guests, with a fault for each direction of each link.
//!
//! Each guest's QEMU connects to a Unix socket, and sends each frame after its length. The last byte
//! of a MAC address is the number of its node.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// The size of the length that comes before each frame.
const PREFIX: usize = 4;
/// A link holds this many frames for a guest that takes none, and loses the rest.
const QUEUED_FRAMES: usize = 4096;

/// What one direction of a link does to its frames. Neither end is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Sound,
    /// Loses every frame.
    Cut,
    /// Loses one frame in this many.
    Lossy(u32),
    /// Holds each frame for this long, on the host's clock.
    Slow(Duration),
}

struct Frame {
    /// The frame after its length, as QEMU sends and takes it.
    bytes: Vec<u8>,
    arrived: Instant,
}

/// The sockets of a switch, before the guests have connected.
pub struct Sockets(Vec<UnixListener>);

pub fn socket_name(segment: &str, node: usize) -> String {
    format!("{segment}-{node}.socket")
}

impl Sockets {
    pub fn listen(dir: &Path, segment: &str, nodes: usize) -> Result<Self> {
        // A socket's path may have only 107 bytes, so it goes through the directory's descriptor.
        let dir = File::open(dir)?;
        let mut listeners = Vec::new();
        for node in 1..=nodes {
            let name = socket_name(segment, node);
            let listener = UnixListener::bind(format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()))
                .with_context(|| format!("cannot make {name}"))?;
            listener.set_nonblocking(true)?;
            listeners.push(listener);
        }
        Ok(Self(listeners))
    }

    /// Starts to forward frames. Every guest must have connected by now.
    pub fn into_switch(self) -> Result<Switch> {
        let mut ports = Vec::new();
        for listener in self.0 {
            let (port, _) = listener
                .accept()
                .context("a guest has not connected to the switch")?;
            ports.push(port);
        }
        Ok(Switch::between(ports)?)
    }
}

/// Its threads end when the guests do.
pub struct Switch {
    directions: Vec<Direction>,
}

struct Direction {
    from: usize,
    to: usize,
    link: Arc<Mutex<Link>>,
}

impl Switch {
    /// The first port is node 1's.
    fn between(ports: Vec<UnixStream>) -> io::Result<Self> {
        let mut outlets = Vec::new();
        for port in &ports {
            outlets.push(Arc::new(Mutex::new(port.try_clone()?)));
        }
        let mut directions = Vec::new();
        for (from, port) in (1..).zip(ports) {
            let mut queues = Vec::new();
            for (to, outlet) in (1..).zip(&outlets).filter(|(to, _)| *to != from) {
                let link = Arc::new(Mutex::new(Link::Sound));
                directions.push(Direction {
                    from,
                    to,
                    link: link.clone(),
                });
                let (queue, frames) = mpsc::sync_channel(QUEUED_FRAMES);
                queues.push((to, queue));
                let outlet = outlet.clone();
                thread::spawn(move || carry(&frames, &link, &outlet));
            }
            thread::spawn(move || forward(port, &queues));
        }
        Ok(Self { directions })
    }

    pub fn set(&self, from: usize, to: usize, link: Link) -> Result<()> {
        let mut directions = self.directions.iter();
        let direction = directions
            .find(|direction| direction.from == from && direction.to == to)
            .with_context(|| format!("there is no link from node {from} to node {to}"))?;
        *lock(&direction.link) = link;
        Ok(())
    }

    pub fn mend(&self) {
        for direction in &self.directions {
            *lock(&direction.link) = Link::Sound;
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Puts each frame of one guest into the queues of the nodes that it is for, until the guest ends.
fn forward(port: UnixStream, queues: &[(usize, SyncSender<Frame>)]) -> io::Result<()> {
    let mut port = BufReader::new(port);
    loop {
        let mut prefix = [0; PREFIX];
        port.read_exact(&mut prefix)?;
        let mut bytes = prefix.to_vec();
        bytes.resize(PREFIX + u32::from_be_bytes(prefix) as usize, 0);
        port.read_exact(&mut bytes[PREFIX..])?;
        let Some(destination) = bytes[PREFIX..].first_chunk::<6>() else {
            continue;
        };
        let is_for_all = destination[0] & 1 == 1;
        for (node, queue) in queues {
            if is_for_all || usize::from(destination[5]) == *node {
                let _ = queue.try_send(Frame {
                    bytes: bytes.clone(),
                    arrived: Instant::now(),
                });
            }
        }
    }
}

/// Delivers the frames of one direction of one link, until either guest ends.
fn carry(
    frames: &Receiver<Frame>,
    link: &Mutex<Link>,
    outlet: &Mutex<UnixStream>,
) -> io::Result<()> {
    let mut since_last_loss = 0;
    for frame in frames {
        let link = *lock(link);
        match link {
            Link::Sound => {}
            Link::Cut => continue,
            Link::Lossy(one_in) => {
                since_last_loss += 1;
                if since_last_loss >= one_in {
                    since_last_loss = 0;
                    continue;
                }
            }
            Link::Slow(delay) => thread::sleep(delay.saturating_sub(frame.arrived.elapsed())),
        }
        lock(outlet).write_all(&frame.bytes)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const EVERYBODY: u8 = 0xff;

    struct Bench {
        switch: Switch,
        guests: Vec<UnixStream>,
    }

    impl Bench {
        fn new() -> Self {
            let pairs = (0..3).map(|_| UnixStream::pair().expect("a pair of sockets"));
            let (ports, guests) = pairs.unzip();
            let switch = Switch::between(ports).expect("a switch");
            Self { switch, guests }
        }

        fn send(&mut self, from: usize, to: u8, payload: u8) {
            let first = if to == EVERYBODY { 0xff } else { 2 };
            let frame = [0, 0, 0, 7, first, 0, 0, 0, 0, to, payload];
            self.guests[from - 1].write_all(&frame).expect("a send");
        }

        fn receive(&mut self, node: usize) -> u8 {
            let mut frame = [0; 11];
            let guest = &mut self.guests[node - 1];
            let patience = Some(Duration::from_mins(1));
            guest.set_read_timeout(patience).expect("a timeout");
            guest.read_exact(&mut frame).expect("a frame");
            frame[10]
        }
    }

    #[test]
    fn a_frame_reaches_its_node_and_a_broadcast_all_others() {
        let mut bench = Bench::new();
        bench.send(1, 2, 10);
        bench.send(1, EVERYBODY, 11);
        assert_eq!([bench.receive(2), bench.receive(2)], [10, 11]);
        assert_eq!(bench.receive(3), 11);
        bench.send(3, 1, 12);
        assert_eq!(bench.receive(1), 12);
    }

    #[test]
    fn a_lossy_link_loses_frames_in_one_direction_only() {
        let mut bench = Bench::new();
        bench.switch.set(1, 2, Link::Lossy(2)).expect("a link");
        for payload in 1..=3 {
            bench.send(1, 2, payload);
            bench.send(2, 1, payload);
        }
        assert_eq!([bench.receive(2), bench.receive(2)], [1, 3]);
        assert_eq!([bench.receive(1), bench.receive(1)], [1, 2]);
    }

    #[test]
    fn a_slow_link_holds_its_frames() {
        let mut bench = Bench::new();
        let delay = Duration::from_millis(30);
        bench.switch.set(1, 2, Link::Slow(delay)).expect("a link");
        let sent = Instant::now();
        bench.send(1, 2, 1);
        bench.receive(2);
        assert!(sent.elapsed() >= delay);
    }

    #[test]
    fn a_link_that_does_not_exist_is_refused() {
        let switch = Bench::new().switch;
        assert!(switch.set(1, 1, Link::Cut).is_err());
        assert!(switch.set(1, 4, Link::Cut).is_err());
    }
}
