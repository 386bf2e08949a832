//! Puts one incident into words: its summary, the adapter's role, the notes and the next steps.

use super::cause::{Chain, SLACK_S};
use super::explanation::{AdapterRole, Confidence, Diagnosis, Relation, Step};
use super::reading::{Concern, Reading};
use crate::terms::{Fact, Kind, Layer};

const MAX_STEPS: usize = 5;

pub fn diagnose(events: &[Reading], chain: &Chain) -> Diagnosis {
    let first = &events[chain.first()];
    let main = &events[chain.main];
    let mut diagnosis = Diagnosis {
        summary: format!("{}.", main.headline),
        first_event: None,
        confidence: first.confidence,
        adapter_role: first.role,
        rdma_related: chain.concern.as_answer(),
        host: first.facts.text(Fact::Host).map(str::to_owned),
        boot: first.boot.number,
        notes: Vec::new(),
        next_steps: Vec::new(),
        events: Vec::new(),
    };
    // These events' notes and steps become the incident's.
    let mut voices = vec![first];
    if chain.outside_cause.is_some() {
        if first.layer == Layer::Platform {
            tell_platform_error(&mut diagnosis, first, main);
            voices.push(main);
        } else {
            // An adapter that is only starved of interrupts needs none of the advice for a sick one.
            tell_starvation(&mut diagnosis, first, main);
        }
    }
    if let Some(sequel) = chain.sequel {
        tell_sequel(&mut diagnosis, &events[sequel], first, chain);
        voices.push(&events[sequel]);
    }
    tell_aftermath(&mut diagnosis, events, chain);
    for note in voices.iter().flat_map(|voice| &voice.notes) {
        if !diagnosis.notes.contains(note) {
            diagnosis.notes.push(note.clone());
        }
    }
    tell_victims(&mut diagnosis, events, chain);
    add_caveats(&mut diagnosis, events, first);
    if chain.concern == Concern::Unknown {
        diagnosis.confidence = Confidence::Undecided;
    }
    diagnosis.next_steps = merge_steps(&voices);
    diagnosis
}

fn tell_platform_error(diagnosis: &mut Diagnosis, cause: &Reading, effect: &Reading) {
    diagnosis.summary = format!("{}, after {}.", effect.headline, cause.headline);
    if diagnosis.adapter_role != AdapterRole::Victim {
        diagnosis.adapter_role = AdapterRole::Unknown;
    }
}

/// For a queue that timed out because a CPU was stuck or had crashed.
fn tell_starvation(diagnosis: &mut Diagnosis, cause: &Reading, effect: &Reading) {
    diagnosis.summary = format!("{}. Then {}.", cause.headline, effect.headline);
    diagnosis.adapter_role = AdapterRole::Victim;
    let moment = &cause.event.first.moment;
    let has_exact_times = moment.is_measured && moment.doubt(&effect.event.first.moment) == 0.0;
    diagnosis.confidence = if has_exact_times {
        Confidence::Likely
    } else {
        Confidence::Possible
    };
    diagnosis.notes.push(format!(
        "The trouble at line {} began first, with no sign of RDMA code. A CPU that is stuck or has crashed serves no interrupts, so queues time out.",
        cause.event.first.line
    ));
}

fn tell_sequel(diagnosis: &mut Diagnosis, sequel: &Reading, first: &Reading, chain: &Chain) {
    diagnosis.summary += &format!(" Then {}.", sequel.headline);
    let decides_role = if sequel.role == AdapterRole::Cause {
        // An adapter that fails outright is no mere victim of one queue's error.
        diagnosis.adapter_role != AdapterRole::Cause && chain.outside_cause.is_none()
    } else {
        sequel.peer_answered && diagnosis.adapter_role == AdapterRole::Unknown
    };
    if decides_role && first.layer != Layer::Platform {
        diagnosis.adapter_role = sequel.role;
        diagnosis.confidence = Confidence::Possible;
    }
}

/// Mentions the later events that a reader must not miss, however little they explain.
fn tell_aftermath(diagnosis: &mut Diagnosis, events: &[Reading], chain: &Chain) {
    for (kind, sentence) in [
        (Kind::Mlx5LostInterrupt, " An interrupt was lost."),
        (Kind::KernelPanic, " The kernel panicked."),
    ] {
        let mut followers = chain.related(events, Relation::Followed);
        if followers.any(|reading| reading.event.kind == kind) {
            diagnosis.summary += sentence;
        }
    }
}

/// Names the victims, and admits it if they complained before the cause did.
fn tell_victims(diagnosis: &mut Diagnosis, events: &[Reading], chain: &Chain) {
    let victims: Vec<_> = chain.related(events, Relation::Victim).collect();
    let Some(earliest) = victims.first().map(|victim| victim.event) else {
        return;
    };
    let mut names: Vec<_> = victims
        .iter()
        .map(|victim| victim.event.kind.consumer())
        .collect();
    names.sort_unstable();
    names.dedup();
    let first = &events[chain.first()];
    // An RDMA error that the job printed itself shows that the job uses RDMA.
    let uses_rdma = victims.iter().any(|victim| {
        victim.concern == Concern::Rdma || victim.is_programs() && first.is_programs()
    });
    diagnosis.summary += &match names[..] {
        [name] if uses_rdma => format!(" {name} is a victim."),
        [name] => format!(" {name} is a victim, if it runs over this adapter."),
        _ => format!(" {} are victims.", names.join(" and ")),
    };
    let ahead_s = first.event.onset - earliest.onset;
    let doubt_s = first.event.first.moment.doubt(&earliest.first.moment);
    if ahead_s > SLACK_S + doubt_s && first.layer.hits_whole_adapter() {
        diagnosis.notes.push(format!(
            "{} complained {ahead_s:.0} s before the onset that the driver's lines show. It depends on the adapter and not the reverse, so the trouble may be that much older.",
            earliest.kind.consumer()
        ));
    }
}

/// Says where the form of the log weakens the diagnosis.
fn add_caveats(diagnosis: &mut Diagnosis, events: &[Reading], first: &Reading) {
    let first_line = &first.event.first;
    let is_blurred = |reading: &Reading| reading.event.first.moment.doubt(&first_line.moment) > 0.0;
    if events.iter().any(is_blurred) {
        diagnosis.notes.push("dmesg -H drops the seconds once a minute, so times between these events may be a minute off, and their order with them. Plain dmesg has them exactly.".to_owned());
    }
    if first_line.is_quoted {
        diagnosis.confidence = diagnosis.confidence.min(Confidence::Possible);
        diagnosis.notes.push("The message is quoted in a sentence. The log itself, with its times and counts, is not here.".to_owned());
    }
}

/// Of steps that differ only in their command, the fullest stays. Reading comes before disrupting,
/// and the last step, which may be the only disruptive one, is never crowded out.
fn merge_steps(voices: &[&Reading]) -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::new();
    for step in voices.iter().flat_map(|voice| &voice.steps) {
        match steps
            .iter_mut()
            .find(|known| known.purpose() == step.purpose())
        {
            Some(known) if step.text.len() > known.text.len() => *known = step.clone(),
            Some(_) => {}
            None => steps.push(step.clone()),
        }
    }
    steps.sort_by_key(|step| step.impact);
    while steps.len() > MAX_STEPS {
        steps.remove(MAX_STEPS - 1);
    }
    steps
}
