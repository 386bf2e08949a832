//! Weighs the incidents of a job's ranks against one another.

use super::explanation::Event;
use super::incident::{Gravity, Incident};
use crate::terms::Kind;

/// Once a rank has failed outside RDMA, that accounts for what the others say of having lost it.
pub fn put_ranks_after_the_one_that_failed(incidents: &mut [Incident]) {
    let failure = incidents
        .iter()
        .map(Incident::first_event)
        .filter(|event| event.kind == Kind::JobFailure)
        .min_by_key(|event| event.line);
    let Some(failure) = failure else {
        return;
    };
    let file = failure.file.clone();
    let line = failure.line;
    let follows =
        |event: &Event| event.kind == Kind::JobCommError && event.file == file && event.line > line;
    for incident in incidents {
        if incident.events.iter().all(follows) {
            incident.gravity = Gravity::LEAST;
        }
    }
}
