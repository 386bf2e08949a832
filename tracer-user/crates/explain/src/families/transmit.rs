//! Transmit queues that stopped: the netdev watchdog, and what drivers add to it.

use crate::diagnosis::explanation::{AdapterRole::*, Confidence::*};
use crate::diagnosis::reading::Reading;
use crate::matching::rule::{Action, Rule, Sign, aside, detail, echo, event};
use crate::terms::Kind::*;
use crate::terms::{Fact, Facts, Value, device};

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(NetdevWatchdog, "WATCHDOG", r"NETDEV WATCHDOG: CPU: {cpu:d}: transmit queue {queue_index:d} timed out( {timed_out_ms:d} ms)?").sign_of(Sign::TxTimeout),
    event(NetdevWatchdog, "WATCHDOG", r"NETDEV WATCHDOG: {netdev:w} \({driver:w}?\): transmit (queue {queue_index:d} )?timed out( {timed_out_ms:d} ms)?").sign_of(Sign::TxTimeout),
    event(NetdevWatchdog, "WATCHDOG", r"NETDEV WATCHDOG: {netdev:w}: transmit timed out").sign_of(Sign::TxTimeout),
    echo(NetdevWatchdog, "Prod:", r"TX timeout on queue: {queue_index:d}, QP: {qpn:x}, CQ: {cqn:x}, Cons: {sq_cons:x}, Prod: {sq_prod:x}"),

    event(IpoibTxTimeout, "msecs", r"{netdev:w}: transmit timeout: latency {latency_ms:d} msecs").sign_of(Sign::TxTimeout),
    echo(IpoibTxTimeout, "tx_head", r"{netdev:w}: queue (\({queue_index:d}\) )?stopped:? {queue_stopped:d}, tx_head {tx_head:d}, tx_tail {tx_tail:d}(, global_tx_head {global_tx_head:d}, global_tx_tail {global_tx_tail:d})?(,? tx_outstanding {tx_outstanding:d})?(,? ipoib_sendq_size:? {sendq_size:d})?"),
    event(IpoibTxTimeout, "txq", r"{netdev:w}: timeout txq %x q {queue_index:d} stopped {queue_stopped:d} stops"),
    aside(IpoibTxTimeout, "tx_timeout", r"{netdev:w}: ipoib_open failed recovering from a tx_timeout, err\({reopen_errno:d}\)"),
    event(IpoibSendsNotCompleted, "timing", r"{netdev:w}: timing out; {sends_not_completed:d} sends( {receives_not_completed:d} receives)? not completed"),
    event(IpoibSendsNotCompleted, "timing", r"{netdev:w}: RX drain timing out"),

    echo(Mlx5TxTimeout, "TX~timeout detected", r"TX timeout detected").on_rdma_device().sign_of(Sign::TxTimeout),
    event(Mlx5TxTimeout, "Prod:", r"TX timeout on queue: {queue_index:d}, SQ: {sqn:x}, CQ: {cqn:x}, SQ Cons: {sq_cons:x},? SQ Prod: {sq_prod:x}(, usecs since last trans: {usecs_since_last_trans:d})?"),
    aside(Mlx5TxTimeout, "tx_timeout", r"failed recovering from a tx_timeout, err\({reopen_errno:d}\)"),
    detail(Mlx5TxTimeout, "mlx5_", r"Wait for (ICO)?SQ {sqn:x} flush timeout \((sq )?cc = {sq_cons:x}, (sq )?pc = {sq_prod:x}\)"),
    echo(Mlx5RxTimeout, "min_rx_wqes wqes", r"Failed to get min RX wqes on (Channel\[{channel:d}\] )?RQN\[{rqn:x}\]( wq cur_sz\({cur_sz:d}\))?( min_rx_wqes\({min_rx_wqes:d}\))?").after_waiting(20.0),
    event(Mlx5RxTimeout, "channel:", r"RX timeout on channel: {channel:d},( ICOSQ: {icosqn:x},?)? RQ: {rqn:x}, CQ: {cqn:x}").after_waiting(20.0),
    // The driver prints this after either timeout, as it looks for events that raised no interrupt.
    Rule::new(Action::AsideToLatest, "irqn", r"EQ {eqn:x}: Cons = {eq_cons:x}, irqn = {irqn:x}"),

    event(Mlx5LostInterrupt, "eqes", r"Recover(ed)? {eqes_recovered:d} eqes on EQ {eqn:x}"),
    event(Mlx5LostInterrupt, "EQEs", r"Recovered {eqes_recovered:d} EQEs on {eq=cmd_eq}").after_waiting(60.0),
    echo(Mlx5LostInterrupt, "recovered", r"cmd\[{command_slot:d}\]: {command:w}\({opcode:x}\) (Async, )?recovered after timeout").after_waiting(60.0),

    event(NicTxHang, "Hang", r"Detected (Hardware|Tx) Unit Hang"),
    event(NicTxHang, "tx_timeout", r"tx_timeout(: VSI_(seid|num): %d, Q {queue_index:d}| recovery level)").on_device(),
    event(NicTxHang, "ixgbe", r"tx hang %d detected on queue {queue_index:d}").on_device(),
    event(NicTxHang, "bnxt_en tg3", r"(transmit timed out, resetting|TX timeout detected, starting reset task)").on_device(),
];

fn is_ipoib(reading: &Reading) -> bool {
    reading.near(IpoibTxTimeout).is_some()
        || reading
            .facts
            .text(Fact::Netdev)
            .is_some_and(device::is_ipoib_name)
}

pub fn watchdog(reading: &mut Reading) {
    // The oldest format has neither fact, which the JSON then shows as null.
    for fact in [Fact::Driver, Fact::QueueIndex] {
        if !reading.facts.has(fact) {
            reading.derive(fact, ());
        }
    }
    if is_ipoib(reading) {
        reading.say("{netdev|an interface}[ ({driver})]: IPoIB transmit");
    } else if device::names_rdma_device(&reading.facts) || reading.near(Mlx5TxTimeout).is_some() {
        reading.say("{netdev|an interface}[ ({driver})]: transmit");
    } else {
        reading.say(
            "{netdev|a network interface}[ ({driver})]: transmit[ queue {queue_index*}] timed out",
        );
        other_nic(reading);
        return;
    }
    reading.say_more("[ queue {queue_index*}] timed out[ after {timed_out_ms} ms]");
    if let Some(timeout) = reading
        .near(IpoibTxTimeout)
        .or_else(|| reading.near(Mlx5TxTimeout))
    {
        reading.conclude_as(timeout);
        reading.say_more("[ in {mode} mode]");
    } else if reading.facts.has(Fact::Driver) {
        reading.note("The queue was stopped and nothing left it. The driver's own lines, which would say more, are not in the log.");
        stalled_queue_steps(reading);
    } else {
        reading.note("This is the watchdog's oldest format. It names neither the driver nor the queue, and nothing here shows why sending stopped.");
        reading.suggest("Find the driver's own lines in the full log: dmesg | grep -A3 WATCHDOG");
        stalled_queue_steps(reading);
    }
}

/// Reads the timeout of an interface that is on no RDMA adapter.
fn other_nic(reading: &mut Reading) {
    let names_driver = reading.facts.has(Fact::Driver);
    reading.rule_out_rdma(if names_driver { Certain } else { Likely });
    reading.note("Nothing in the log makes {netdev|this interface} an RDMA interface.");
    reading.suggest("Read the driver's and firmware's versions, and take them to its maker: ethtool -i {netdev|INTERFACE}");
}

pub fn nic_hang(reading: &mut Reading) {
    reading.say("{netdev|a network interface}[ ({driver})]: the transmit unit hung");
    other_nic(reading);
}

fn stalled_queue_steps(reading: &mut Reading) {
    // The watchdog barks for as long as a queue stands still, unless its interface stays closed.
    reading.has_passed =
        reading.near(Mlx5RxTimeout).is_none() && !reading.facts.has(Fact::ReopenErrno);
    reading.suggest("While the node is stuck, see which queues stand still and why: qptrace scan -o stall.jsonl");
    if is_ipoib(reading) {
        reading.suggest("From another node, read this port's counters twice with perfquery. A rising PortXmitWait means that the switch gives it no credits.");
    } else {
        reading
            .suggest("Look at the switch port's pause counters: a pause storm stops a queue too.");
    }
    reading.suggest_disruptive("If it does not recover, drain the node and reload the driver or reboot. That destroys the evidence.");
}

/// How far a ring's head is ahead of its tail. Both counters wrap at `bits`.
fn outstanding(facts: &Facts, head: Fact, tail: Fact, bits: u32) -> Option<i64> {
    let ahead = facts.number(head)?.wrapping_sub(facts.number(tail)?);
    Some(ahead.rem_euclid(1 << bits))
}

pub fn ipoib_timeout(reading: &mut Reading) {
    reading.say("{netdev}: IPoIB transmit timeout[, latency {latency_ms*} ms]");
    judge_ipoib_counters(reading);
    reading.note("Reopening {netdev} failed too, with error {reopen_errno}.");
    if let Some(reopen) = reading.near(Mlx5RxTimeout)
        && reopen.first.line > reading.event.first.line
    {
        reading.derive(Fact::ReopenFailed, true);
        reading.note(&format!(
            "Reopening {{netdev}} failed too (line {}): its new receive queues never filled.",
            reopen.first.line
        ));
        judge_interrupts(reading, reopen.facts.has(Fact::Eqn));
    }
    stalled_queue_steps(reading);
}

fn judge_ipoib_counters(reading: &mut Reading) {
    let facts = &reading.event.facts;
    let Some(datagrams) = outstanding(facts, Fact::TxHead, Fact::TxTail, 32) else {
        return;
    };
    reading.derive(Fact::HeadMinusTail, datagrams);
    let has_repeats = reading.event.count() > 1;
    let tail_advanced = facts.all(Fact::TxTail).count() > 1;
    if has_repeats {
        reading.derive(Fact::TailAdvanced, tail_advanced);
    }
    let are_all_zero = [Fact::TxHead, Fact::TxTail, Fact::GlobalTxHead]
        .into_iter()
        .flat_map(|fact| facts.all(fact))
        .all(|value| *value == Value::Number(0));
    let watchdog = reading.near(NetdevWatchdog);
    let is_on_mlx5 = watchdog.is_some_and(|watchdog| watchdog.facts.is(Fact::Driver, "mlx5_core"))
        || reading.near(Mlx5RxTimeout).is_some();
    if are_all_zero && is_on_mlx5 {
        reading.derive(Fact::Mode, "enhanced");
        reading.blame(Cause, Likely);
        reading.note("In enhanced mode mlx5 sends from its own queues, so the zero tx_head and tx_tail counters mean nothing.");
    } else if are_all_zero {
        reading.note("The counters are all zero. Enhanced mode never moves them, so they do not show that the queue was empty.");
    } else if datagrams == 0 {
        reading.note("No datagram was outstanding. In connected mode one peer that does not answer can fill the shared queue and stop the whole interface.");
        let in_all_modes = outstanding(facts, Fact::GlobalTxHead, Fact::GlobalTxTail, 32);
        if let Some(count) = in_all_modes.or(facts.number(Fact::TxOutstanding)) {
            reading.derive(Fact::Outstanding, count);
        }
        reading
            .suggest("See whether {netdev} is in connected mode: cat /sys/class/net/{netdev}/mode");
    } else if has_repeats && !tail_advanced {
        reading.blame(Cause, Likely);
        reading.note("tx_head is {head_minus_tail} ahead of tx_tail, which never moved: sends stopped completing. Datagrams wait for no peer, which leaves the adapter, its driver or its link.");
    } else {
        reading.blame(Cause, Possible);
        reading.note("tx_head is {head_minus_tail} ahead of tx_tail: sends were slow to complete, or never did.");
    }
}

/// Says what the driver found when it polled the event queue by hand.
fn judge_interrupts(reading: &mut Reading, polled: bool) {
    if let Some(recovered) = reading
        .near(Mlx5LostInterrupt)
        .and_then(|lost| lost.facts.number(Fact::EqesRecovered))
    {
        reading.derive(Fact::EqesRecovered, recovered);
        reading.blame(Unknown, Likely);
        reading.note("The driver found events waiting in the event queue: the adapter had done the work, and its interrupt was lost or not served.");
        interrupt_steps(reading);
    } else if polled {
        reading.derive(Fact::EqesRecovered, 0);
        reading.blame(Cause, Likely);
        reading.note("No lost interrupt was recovered: the driver polled the event queue and found nothing. That points at the adapter or its link.");
    }
}

fn interrupt_steps(reading: &mut Reading) {
    reading.suggest("See whether the adapter's interrupt counts still rise, and on which CPUs: grep mlx5 /proc/interrupts");
    reading.suggest("Look for interrupt remapping faults, and for \"No irq handler\". In a virtual machine, look at the host too.");
}

pub fn mlx5_tx_timeout(reading: &mut Reading) {
    if let Some(count) = outstanding(&reading.facts, Fact::SqProd, Fact::SqCons, 16) {
        reading.derive(Fact::ProdMinusCons, count);
    }
    let waited = reading
        .facts
        .number(Fact::UsecsSinceLastTrans)
        .map(|micros| micros as f64 / 1e6);
    if let (Some(uptime), Some(waited)) = (reading.event.first.moment.uptime, waited) {
        reading.derive(
            Fact::TxStallBeganUptimeS,
            ((uptime - waited).max(0.0) * 10.0).round() / 10.0,
        );
    }
    reading.say("{device|mlx5}: transmit timeout[ on send queue {sqn*}][, with {prod_minus_cons} ring slots outstanding]");
    reading.blame(Cause, Possible);
    judge_interrupts(reading, reading.facts.has(Fact::Eqn));
    reading.note("Reopening the channels failed too, with error {reopen_errno}.");
    stalled_queue_steps(reading);
}

pub fn mlx5_rx_timeout(reading: &mut Reading) {
    reading
        .say("{device|mlx5}: on opening, the receive queues[ of channel {channel*}] never filled");
    reading.blame(Cause, Possible);
    reading.note("A new channel is filled from its first interrupt, and that never happened.");
    judge_interrupts(reading, reading.facts.has(Fact::Eqn));
    stalled_queue_steps(reading);
}

pub fn lost_interrupt(reading: &mut Reading) {
    reading.derive(Fact::Occurrences, reading.event.count());
    reading.say("{adapter|mlx5}: an interrupt was lost[ for firmware command {command*}][ on event queue {eqn*}]");
    reading.blame(Unknown, Likely);
    reading.note("The adapter had done the work: the driver found the event by polling. The fault is in interrupt delivery.");
    interrupt_steps(reading);
}

pub fn not_completed(reading: &mut Reading) {
    reading.say("{netdev}: on going down, IPoIB gave up waiting[ for {sends_not_completed} sends][ and {receives_not_completed} receives]");
    reading.blame(Cause, Possible);
    reading
        .note("A queue pair in the error state must flush its work at once, and this one did not.");
    stalled_queue_steps(reading);
}
