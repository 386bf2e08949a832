//! PyTorch's watchdog over NCCL, its store, and Gloo.

use crate::matching::rule::{Rule, detail, event};
use crate::terms::Ending::Tcp;
use crate::terms::Fact;
use crate::terms::Kind::*;

/// A format for a line that begins with a process group, as in `[PG ID 1 PG GUID 7(name) Rank 3]`.
macro_rules! in_group {
    ($rest:literal) => {
        concat!(
            r"\[(PG (ID %d PG GUID )?({process_group:d}\b)?[^\]]{0,100}?)?Rank {group_rank:d}\] ",
            $rest
        )
    };
}

/// A format for the watchdog's timeout, with as much as a line that is cut short still holds.
macro_rules! timeout {
    ($before:literal) => {
        concat!(
            $before,
            r"Watchdog caught collective operation timeout(: WorkNCCL\((SeqNum={seq_num:d}, )?(OpType={collective=[A-Z_]+},)?",
            r"( NumelIn={numel_in:d}, (NumelOut={numel_out:d},)?)?(.{0,120}? ran for {ran_ms:d} milliseconds)?)?"
        )
    };
}
const TIMED_OUT: &str = "a collective timed out";
const NO_RENDEZVOUS: &str = "the ranks did not all meet at the start";

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(JobCommError, "Watchdog", timeout!(r"\[Rank {group_rank:d}\] ")).by("NCCL").with(Fact::Problem, TIMED_OUT),
    event(JobCommError, "Watchdog", timeout!("")).by("NCCL").with(Fact::Problem, TIMED_OUT),
    detail(JobCommError, "ast~enqueued", in_group!(r".{0,80}?(at (NCCL )?work( sequence id)?: {failed_seq_num:d}|Received a (dump signal|timeout signal)).{0,200}?[Ll]ast enqueued (NCCL )?work: {last_enqueued:d}, last completed (NCCL )?work: {last_completed:d}[.,]?")).by("NCCL"),
    detail(JobCommError, "Some~NCCL~op", r"Some NCCL operations have failed or timed out").by("NCCL"),
    detail(JobCommError, "ProcessGroupNCCL's", r"ProcessGroupNCCL's {problem=watchdog got stuck} for %d seconds").by("NCCL"),
    event(JobCommError, "ncclUniqueId", r"is setting up NCCL communicator and retrieving ncclUniqueId from \[{source_rank:d}\]").by("NCCL").with(Fact::Problem, "a rank never joined the communicator"),
    event(JobCommError, "gloo/transport", r"gloo/transport/tcp/\S+ ({problem=Connection (closed|reset) by peer}( \[{peer:a}\])?|{problem=Read error} \[{peer:a}\]|{problem=Timed out waiting})").by("Gloo"),

    event(JobFailure, "client~socket", r"The client socket has timed out after \w+ while trying to connect to \({peer:a}").ending(Tcp).with(Fact::Problem, NO_RENDEZVOUS),
    event(JobFailure, "clients~joined RendezvousTimeoutError RendezvousConnectionError", r"Timed out after %d seconds waiting for clients|Rendezvous(Timeout|Connection)Error(:|$)").ending(Tcp).with(Fact::Problem, NO_RENDEZVOUS),
    event(JobFailure, "connectFullMesh", r"Gloo connectFullMesh failed").ending(Tcp).by("Gloo").with(Fact::Problem, NO_RENDEZVOUS),
];
