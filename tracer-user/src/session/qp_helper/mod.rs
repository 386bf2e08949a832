//! Asks adapters about single QPs. Each question is a firmware command, which with dead firmware
//! blocks for a minute in a state that no signal ends. So a helper process puts them, one at a time,
//! and a question that is late counts as having no answer.

mod netlink;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use qptrace_sample::drivers::read_qp_dump;
use qptrace_trace::{BootTime, Peer, QpContext, QpQuestion, Qpn, QueueId, Record};
use serde::{Deserialize, Serialize};

/// The hidden command that runs [`serve`].
pub const COMMAND: &str = "ask-qps";
const DEADLINE: Duration = Duration::from_secs(1);
/// An adapter that has missed the deadline is left alone for this long, and while its helper lives.
const REST: Duration = Duration::from_secs(30);
const QUESTIONS_PER_HELPER: usize = 512;
/// An adapter gets this many questions at once, which a scan may need, and then so many a second.
const BURST: f64 = 4096.0;
const PER_SECOND: f64 = 50.0;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Question {
    qp: (u32, Qpn),
    blocks: u32,
    lacks_far_end: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Answer {
    context: Option<QpContext>,
    far_end: Option<(Option<Peer>, Qpn)>,
}

struct Helper {
    asked: BootTime,
    unanswered: VecDeque<QueueId>,
    answers: Receiver<Answer>,
    last_heard: BootTime,
}

struct Adapter {
    helper: Option<Helper>,
    /// How many questions it may get, and as of when.
    allowance: (f64, BootTime),
    rests_until: BootTime,
}

#[derive(Default)]
pub struct QpHelpers {
    adapters: BTreeMap<String, Adapter>,
    /// These could not be put.
    refusals: Vec<Record>,
}

fn no_answer(t: BootTime, id: QueueId) -> Record {
    let context = None;
    Record::Context { t, id, context }
}

impl QpHelpers {
    /// Puts as many of the questions as the adapters may get now, and does not wait.
    pub fn ask(&mut self, t: BootTime, questions: &[QpQuestion], is_sound: impl Fn(&str) -> bool) {
        let mut by_device = BTreeMap::<_, Vec<_>>::new();
        (questions.iter())
            .for_each(|own| by_device.entry(own.device.as_str()).or_default().push(own));
        for (device, mut questions) in by_device {
            let adapter = self.adapters.entry(device.to_owned()).or_insert(Adapter {
                helper: None,
                allowance: (BURST, t),
                rests_until: t,
            });
            if t < adapter.rests_until || !is_sound(device) {
                (self.refusals).extend(questions.iter().map(|own| no_answer(t, own.id)));
                continue;
            }
            let (left, as_of) = adapter.allowance;
            let allowed = BURST.min(left + t.since(as_of).as_secs_f64() * PER_SECOND);
            questions.truncate(QUESTIONS_PER_HELPER.min(allowed as usize));
            if adapter.helper.is_none() && !questions.is_empty() {
                adapter.allowance = (allowed - questions.len() as f64, t);
                adapter.helper = Some(Helper::start(t, device, &questions));
            }
        }
    }

    /// Records the answers that have come, and those that will not. Returns where queues lead.
    pub fn answers(
        &mut self,
        now: BootTime,
        records: &mut Vec<Record>,
    ) -> BTreeMap<QueueId, (Option<Peer>, Qpn)> {
        records.append(&mut self.refusals);
        let mut far_ends = BTreeMap::new();
        for adapter in self.adapters.values_mut() {
            let Some(helper) = &mut adapter.helper else {
                continue;
            };
            let t = helper.asked;
            let has_ended = loop {
                let Answer { context, far_end } = match helper.answers.try_recv() {
                    Ok(answer) => answer,
                    Err(error) => break error == TryRecvError::Disconnected,
                };
                if let Some(id) = helper.unanswered.pop_front() {
                    helper.last_heard = now;
                    records.push(Record::Context { t, id, context });
                    far_ends.extend(far_end.map(|far_end| (id, far_end)));
                }
            };
            let is_late = !has_ended && now.since(helper.last_heard) > DEADLINE;
            if is_late || (has_ended && !helper.unanswered.is_empty()) {
                records.extend(helper.unanswered.drain(..).map(|id| no_answer(t, id)));
                adapter.rests_until = now + REST;
            }
            adapter.helper.take_if(|_| has_ended);
        }
        far_ends
    }
}

impl Helper {
    fn start(t: BootTime, device: &str, questions: &[&QpQuestion]) -> Self {
        let plain = questions.iter().map(|own| Question {
            qp: (own.port, own.lqpn),
            blocks: own.blocks,
            lacks_far_end: own.lacks_far_end,
        });
        let (device, plain, (tell, answers)) =
            (device.to_owned(), plain.collect(), mpsc::channel());
        // If either the thread or the process cannot be started, the channel ends with no answer.
        let thread = thread::Builder::new().name(COMMAND.into());
        let _ = thread.spawn(move || relay(&device, plain, &tell));
        Self {
            asked: t,
            unanswered: questions.iter().map(|own| own.id).collect(),
            answers,
            last_heard: t,
        }
    }
}

/// Ends when the helper does.
fn relay(device: &str, questions: Vec<Question>, answers: &Sender<Answer>) -> io::Result<()> {
    // A helper that hangs must not hold our caller's pipes open.
    let mut helper = Command::new("/proc/self/exe")
        .args([COMMAND, "--", device, &serde_json::to_string(&questions)?])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let lines = helper.stdout.take().into_iter();
    let lines = lines.flat_map(|out| BufReader::new(out).lines());
    for answer in lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
        let _ = answers.send(answer);
    }
    helper.wait().map(drop)
}

/// The helper's side.
pub fn serve(device: &str, questions: &str) -> io::Result<()> {
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    let (device, questions) = (
        netlink::Device::open(device)?,
        serde_json::from_str::<Vec<Question>>(questions)?,
    );
    for Question {
        qp,
        blocks,
        lacks_far_end,
    } in questions
    {
        let began = Instant::now();
        let is_in_time = || began.elapsed() < DEADLINE;
        let dumped = (device.dump(qp)).and_then(|dump| read_qp_dump(&dump, qp.1, blocks));
        let context = dumped.as_ref().map(|dumped| dumped.context);
        let far_end = match dumped {
            _ if !(lacks_far_end && is_in_time()) => None,
            Some(dumped) => Some((dumped.peer, dumped.rqpn)),
            None => device.remote_qpn(qp).map(|rqpn| (None, rqpn)),
        };
        let far_end = far_end.filter(|(_, rqpn)| rqpn.0 != 0);
        writeln!(
            io::stdout(),
            "{}",
            serde_json::to_string(&Answer { context, far_end })?
        )?;
        if !is_in_time() {
            break;
        }
    }
    Ok(())
}
