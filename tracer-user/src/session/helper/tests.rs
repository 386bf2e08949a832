//! Which helpers are started, and what becomes of their answers. The tests play the helpers.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::mpsc::{self, Sender};

use qptrace_trace::{DescriptionQuestion, PortName, PortReading, QpQuestion, Qpn, QueueId};

use super::*;

/// A helper that has been started. Dropping it ends it.
struct Started {
    questions: Vec<Question>,
    output: Sender<Line>,
}

impl Started {
    fn answer(&self, answer: Answer) {
        self.output.send(Line::Answer(Box::new(answer))).unwrap();
        self.output.send(Line::Done).unwrap();
    }

    fn finish(self) {
        for _ in &self.questions {
            self.output.send(Line::Done).unwrap();
        }
    }
}

struct Node {
    helpers: Helpers,
    started: Rc<RefCell<Vec<Started>>>,
    /// The answers of the last pass.
    answers: Vec<Answer>,
}

impl Node {
    fn new() -> Self {
        let started = Rc::<RefCell<Vec<Started>>>::default();
        let list = started.clone();
        let mut helpers = Helpers::new();
        helpers.physical_function_of = |device| Some(device.split_once("-vf")?.0.to_owned());
        helpers.start_process = Box::new(move |_, Request { questions, .. }| {
            let (output, lines) = mpsc::channel();
            list.borrow_mut().push(Started { questions, output });
            Process::of_lines(lines)
        });
        Self {
            helpers,
            started,
            answers: Vec::new(),
        }
    }

    /// Returns the helpers that a pass at this time starts.
    fn pass(&mut self, ms: u64, questions: &[Question]) -> Vec<Started> {
        let now = BootTime(ms * 1_000_000);
        self.answers = self.helpers.take_answers(now);
        self.helpers
            .ask(now, questions.to_vec(), |device| device != "failed");
        self.started.take()
    }

    /// Returns the QPs about which the last pass got an answer, even an empty one.
    fn answered_qps(&self) -> Vec<u64> {
        let id = |answer: &Answer| match answer {
            Answer::Qp { id, .. } => Some(id.0),
            _ => None,
        };
        self.answers.iter().filter_map(id).collect()
    }
}

fn qp(device: &str, id: u64) -> Question {
    Question::QpContext(QpQuestion {
        id: QueueId(id),
        device: device.to_owned(),
        port: 1,
        lqpn: Qpn(id as u32),
        blocks: 16,
        lacks_far_end: false,
    })
}

fn counters(device: &str) -> Question {
    let device = device.to_owned();
    Question::PortCounters(PortName { device, port: 1 })
}

#[test]
fn a_port_is_read_at_most_every_five_seconds_and_never_twice_at_once() {
    let mut node = Node::new();
    let question = [counters("a")];
    node.pass(0, &question).remove(0).finish();
    assert!(node.pass(4_999, &question).is_empty());
    let hung = node.pass(5_000, &question).remove(0);
    assert!(node.pass(60_000, &question).is_empty());
    hung.answer(Answer::Counters(PortReading::default()));
    drop(hung);
    assert_eq!(node.pass(60_250, &question).len(), 1);
    assert!(
        matches!(node.answers[..], [Answer::Counters(_)]),
        "a late reading is still good"
    );
}

#[test]
fn a_hung_adapter_rests_and_holds_up_no_other() {
    let mut node = Node::new();
    let hung = node.pass(0, &[qp("a", 1), qp("a", 2)]).remove(0);
    let others = node.pass(250, &[qp("a", 1), qp("a", 2), qp("b", 3), counters("b")]);
    assert_eq!(others.len(), 2);
    for helper in others {
        helper.finish();
    }
    node.pass(1_000, &[]);
    assert!(node.answered_qps().is_empty());
    node.pass(1_250, &[]);
    assert_eq!(node.answered_qps(), [1, 2]);

    assert!(node.pass(60_000, &[qp("a", 4)]).is_empty());
    hung.answer(no_answer(BootTime(0), &qp("a", 1)).unwrap());
    drop(hung);
    node.pass(60_250, &[]);
    assert_eq!(node.answered_qps(), [4], "the late answer is dropped");
    assert!(node.pass(89_000, &[qp("a", 5)]).is_empty());
    assert_eq!(node.pass(91_000, &[qp("a", 5)]).len(), 1);
}

#[test]
fn an_adapter_is_asked_about_4096_qps_at_once_and_then_about_50_a_second() {
    let mut node = Node::new();
    let questions: Vec<_> = (0..600).map(|id| qp("a", id)).collect();
    let mut asked_at = |ms| {
        let helper = node.pass(ms, &questions).pop()?;
        let count = helper.questions.len();
        helper.finish();
        Some(count)
    };
    for _ in 0..8 {
        assert_eq!(asked_at(0), Some(512));
    }
    assert_eq!(asked_at(0), None);
    assert_eq!(asked_at(2_000), Some(100));
}

#[test]
fn an_adapter_that_its_driver_has_given_up_on_is_not_asked() {
    let mut node = Node::new();
    assert!(
        node.pass(0, &[qp("failed", 1), counters("failed")])
            .is_empty()
    );
    node.pass(250, &[]);
    assert_eq!(node.answered_qps(), [1]);
}

fn descriptions(devices: &[&str]) -> Vec<Question> {
    let question = |device: &&str| {
        Question::Description(DescriptionQuestion {
            device: device.to_string(),
            down_ports: Vec::new(),
            changed_at: BootTime(0),
        })
    };
    devices.iter().map(question).collect()
}

#[test]
fn one_helper_describes_all_virtual_functions_of_a_card() {
    let started = Node::new().pass(0, &descriptions(&["a", "a-vf1", "a-vf2", "b-vf1"]));
    let batches: Vec<_> = started.into_iter().map(|helper| helper.questions).collect();
    let expected = [&["a"][..], &["a-vf1", "a-vf2"], &["b-vf1"]];
    assert_eq!(batches, expected.map(descriptions));
}

#[test]
fn the_functions_behind_a_hung_one_get_another_helper_at_the_deadline() {
    let mut node = Node::new();
    let questions = descriptions(&["a-vf1", "a-vf2", "a-vf3"]);
    let _hung = node.pass(0, &questions).remove(0);
    assert!(node.pass(1_000, &questions).is_empty());
    let second = node.pass(1_250, &questions).remove(0);
    assert_eq!(second.questions, questions[1..]);
    second.finish();
    assert!(node.pass(60_000, &questions[..1]).is_empty());
}
