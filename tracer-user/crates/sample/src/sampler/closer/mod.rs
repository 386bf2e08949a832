//! Second looks, which only some queues need, or which can wait for a later pass.

mod ages;
mod clients;
mod overruns;
mod receives;
mod requests;

use std::collections::BTreeSet;

use qptrace_trace::{BootTime, Coverage, Question, QueueId, Record};

use self::ages::Ages;
use self::clients::Clients;
use self::receives::EmptyRings;
use self::requests::Requests;
use super::{Pass, Sampler};

#[derive(Default)]
pub struct Closer {
    /// The queues that the detector has seen standing still since the last pass.
    asked: BTreeSet<QueueId>,
    requests: Requests,
    receives: EmptyRings,
    clients: Clients,
}

impl Closer {
    /// Keeps the questions that host memory can answer, for the next pass.
    pub fn take(&mut self, questions: &[Question]) {
        for question in questions {
            if let Question::OldestRequest(id) = question {
                self.asked.insert(*id);
            }
        }
    }

    /// Follows the sampler's pass.
    pub fn pass(
        &mut self,
        sampler: &mut Sampler,
        pass: &Pass,
        coverage: &mut Coverage,
        records: &mut Vec<Record>,
    ) {
        let (asked, is_dump) = (
            std::mem::take(&mut self.asked),
            sampler.settings.mode().is_dump(),
        );
        if is_dump || !asked.is_empty() {
            let ages = Ages::new(pass);
            let standing = sampler.open_queues().filter(|queue| match is_dump {
                true => queue.reading.ring.outstanding > 0,
                false => asked.contains(&queue.id),
            });
            for mut queue in standing {
                records.extend(ages.date(&queue));
                records.extend(self.requests.oldest(pass, &mut queue));
            }
        }
        overruns::record(sampler, pass, records);
        if !is_dump {
            self.receives.pass(sampler, pass, records);
        }
        coverage.unread_consumers = self.clients.pass(sampler, pass, records);
    }

    /// What still holds.
    pub fn frame(&self, t: BootTime, records: &mut Vec<Record>) {
        self.receives.frame(t, records);
        self.clients.frame(t, records);
    }
}
