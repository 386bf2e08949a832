//! `cargo xtask bench queues`: the real process, watching many real QPs.

use anyhow::Result;
use vm_tests::Kernel;

use super::guest::Counter;
use super::targets::Targets;

const SCRIPT: &str = include_str!("../../scripts/bench-queues.sh");
const FEW: f64 = 1_000.0;
const USUAL: f64 = 4_000.0;
const MANY: f64 = 10_000.0;
const KIB: f64 = 1024.0;
const MIB: f64 = KIB * KIB;

/// Instructions in a pass, and bytes.
#[derive(Clone, Copy, Default)]
struct Cost {
    idle: f64,
    moved: f64,
    memory: f64,
}

/// Gives the instructions for each queue, beyond those of the `fixed` cost.
fn measure(guest: &mut Counter, command: &str, queues: f64, fixed: Cost) -> Result<Cost> {
    guest.run(&format!("{SCRIPT}\n{command} {queues}"))?;
    let cost = Cost {
        idle: (guest.figure("idle")? - fixed.idle) / queues,
        moved: (guest.figure("moved")? - fixed.moved) / queues,
        memory: guest.figure("memory")?,
    };
    let (start, memory) = (guest.figure("start")? / 1e6, cost.memory / MIB);
    let Cost { idle, moved, .. } = cost;
    print!("{queues:>8}{start:>11.0} M{idle:>10.0}{moved:>10.0}{memory:>10.1} MiB");
    Ok(cost)
}

pub fn run(kernel: Kernel, targets: &mut Targets) -> Result<()> {
    let mut guest = Counter::boot(kernel, "queues")?;
    guest.run("start_mlx5")?;
    println!(
        "\nQPs on {kernel}, with no probes and a trace. Instructions: for one QP all of a pass's, \
         and for more, those that each adds"
    );
    println!(
        "{:>8}{:>13}{:>10}{:>10}{:>14}{:>20}",
        "QPs", "until ready", "idle", "moved", "peak memory", "rdma res show qp"
    );
    let mut idle_records = 0.0;
    let mut sample = |queues, fixed| {
        let cost = measure(&mut guest, "sample_only", queues, fixed)?;
        println!("{:>20.0}", guest.figure("listing")? / queues);
        idle_records += guest.figure("records")?;
        anyhow::Ok(cost)
    };
    let fixed = sample(1.0, Cost::default())?;
    let (few, usual, many) = (
        sample(FEW, fixed)?,
        sample(USUAL, fixed)?,
        sample(MANY, fixed)?,
    );
    measure(&mut guest, "with_probes", USUAL, fixed)?;
    println!("  with probes, and made after the start");

    // A huge page adds up to 2 MiB to a mapping by where that happens to lie, and not for any QP.
    guest.run("echo never >/sys/kernel/mm/transparent_hugepage/enabled")?;
    let mut in_small_pages = |queues| {
        let memory = measure(&mut guest, "sample_only", queues, fixed)?.memory;
        println!("  with no huge pages");
        anyhow::Ok(memory)
    };
    let (least, most) = (in_small_pages(FEW)?, in_small_pages(MANY)?);
    let further = (most - least) / (MANY - FEW) / KIB;
    targets.at_most(
        1_500.0,
        "4,000 QPs: instructions for an idle one",
        usual.idle,
    );
    targets.at_most(
        8_000.0,
        "4,000 QPs: instructions for one that moved",
        usual.moved,
    );
    targets.at_most(32.0, "4,000 QPs: peak memory, MiB", usual.memory / MIB);
    targets.at_most(
        2.0,
        "1,000 to 10,000 QPs: KiB for each further one",
        further,
    );
    targets.at_most(
        1.1,
        "an idle QP among 10,000, against 1,000",
        many.idle / few.idle,
    );
    targets.at_most(
        1.1,
        "one that moved among 10,000, against 1,000",
        many.moved / few.moved,
    );
    targets.at_most(0.0, "samples of idle QPs", idle_records);
    Ok(())
}
