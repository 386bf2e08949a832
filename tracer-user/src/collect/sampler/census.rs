//! Keeps the set of queues in step with the kernel's tables.

use rustc_hash::FxHashMap;
use tracer_common::{ABSENT, RingAddresses};

use super::describe::Describer;
use super::interfaces::Interface;
use super::queue::Queue;
use super::tally::Counted;
use super::{Pass, Sampler};
use crate::collect::probes::Probes;
use crate::drivers::hooks::Role;
use crate::drivers::ib_core::{Device, IbCore, Qp};
use crate::drivers::mlx5::netdev::{self as mlx5_netdev, Mlx5Netdevs, SendQueue};
use crate::drivers::{Driver, OpenedQp, SendRing, ipoib};
use crate::target::{KernelAddress, ReadResult};
use crate::trace::{BlindSpot, QueueInfo, Record};

/// Past this many numbers that are no longer in use, their generations start over.
const REMEMBERED_NUMBERS: usize = 1 << 16;

/// An entry of the kernel's tables.
pub struct Listing {
    /// The device or netdev, and the queue's number there.
    identity: (KernelAddress, u64),
    last_pass: u64,
    /// The queue that is sampled for it, if it was selected.
    pub queue: Option<KernelAddress>,
}

/// How often each device's, or netdev's, queue numbers have been used.
#[derive(Default)]
pub struct Generations(FxHashMap<String, FxHashMap<u64, u32>>);

impl Generations {
    pub fn next(&mut self, home: &str, number: u64, live_queues: usize) -> u32 {
        let numbers = self.0.entry(home.to_owned()).or_default();
        if numbers.len() > live_queues + REMEMBERED_NUMBERS {
            numbers.clear();
        }
        let uses = numbers.entry(number).or_default();
        std::mem::replace(uses, *uses + 1)
    }
}

impl Sampler {
    pub(super) fn take_census(
        &mut self,
        pass: &Pass,
        probes: Option<&Probes>,
        records: &mut Vec<Record>,
        blind_spots: &mut Vec<BlindSpot>,
    ) {
        self.left_out = 0;
        if let Err(error) = pass.devices {
            let reason = format!("cannot list the RDMA devices: {error}");
            blind_spots.push(BlindSpot {
                device: None,
                reason,
            });
            return self
                .queues
                .values_mut()
                .for_each(|queue| queue.unlisted = Some(error));
        }
        self.interfaces.refresh(pass, blind_spots);
        let mut describer = Describer::default();
        for (device, core) in pass
            .devices
            .into_iter()
            .flatten()
            .zip(pass.node.core.iter().cycle())
        {
            if !self.selection.has_device(&device.name) {
                continue;
            }
            match core.qps(pass.memory, device) {
                Ok(qps) => {
                    for (index, address) in qps {
                        self.list(address, (device.address, index), |sampler| {
                            sampler.open_qp(
                                pass,
                                probes,
                                &mut describer,
                                (core, device),
                                (index, address),
                            )
                        });
                    }
                }
                Err(error) => {
                    let reason = format!("cannot list its QPs: {error}");
                    blind_spots.push(BlindSpot {
                        device: Some(device.name.clone()),
                        reason,
                    });
                    for listing in self
                        .listings
                        .values_mut()
                        .filter(|listing| listing.identity.0 == device.address)
                    {
                        listing.last_pass = self.passes;
                        if let Some(queue) = listing
                            .queue
                            .and_then(|address| self.queues.get_mut(&address))
                        {
                            queue.unlisted = Some(error);
                        }
                    }
                }
            }
        }
        self.list_bypassing_qps(pass);
        let interfaces = std::mem::take(&mut self.interfaces.all);
        for interface in &interfaces {
            // The others are listed too, so that their probes can be muted.
            let is_selected = self.selection.has(&netdev_queue_info(interface, 0));
            if let Err(reason) = self.list_netdev_queues(pass, probes, interface, is_selected)
                && is_selected
            {
                let reason = format!("{}: {reason}", interface.netdev.name);
                blind_spots.push(BlindSpot {
                    device: Some(interface.device.clone()),
                    reason,
                });
            }
        }
        self.interfaces.all = interfaces;

        let passes = self.passes;
        let gone = self
            .listings
            .extract_if(.., |_, listing| listing.last_pass != passes);
        for address in gone
            .filter_map(|(_, listing)| listing.queue)
            .collect::<Vec<_>>()
        {
            self.depart(address);
        }
        for queue in self.queues.values_mut() {
            queue.introduce(pass, &mut describer, &self.interfaces, records);
        }
    }

    pub(super) fn depart(&mut self, address: KernelAddress) {
        if let Some(queue) = self.queues.swap_remove(&address) {
            self.listings.swap_remove(&queue.listed_at);
            self.cqs.leave(&queue.cqs);
            self.add_departed(queue);
        }
    }

    /// Whether this pass has found something else at `address`.
    pub(super) fn is_listed_as_other_than(
        &self,
        address: KernelAddress,
        identity: (KernelAddress, u64),
    ) -> bool {
        let listing = self.listings.get(&address);
        listing
            .is_some_and(|listing| listing.last_pass == self.passes && listing.identity != identity)
    }

    pub(super) fn add_departed(&mut self, queue: Queue) {
        let others = self.departed.entry(queue.address).or_default();
        others.reserve_exact(1);
        others.push(queue);
    }

    /// `open` is called for an entry that is new. If it fails, it is tried again on the next pass.
    pub(super) fn list(
        &mut self,
        address: KernelAddress,
        identity: (KernelAddress, u64),
        open: impl FnOnce(&mut Self) -> ReadResult<Option<Queue>>,
    ) {
        match self.listings.find(&address) {
            Some(listing) if listing.identity == identity => {
                return listing.last_pass = self.passes;
            }
            Some(&mut Listing {
                queue: Some(replaced),
                ..
            }) => self.depart(replaced),
            _ => {}
        }
        if self.queues.len() >= self.selection.max_queues {
            return self.left_out += 1;
        }
        let Ok(queue) = open(self) else {
            return self.left_out += 1;
        };
        let listing = Listing {
            identity,
            last_pass: self.passes,
            queue: queue.as_ref().map(|queue| queue.address),
        };
        if let Some(mut queue) = queue {
            self.depart(queue.address);
            queue.listed_at = address;
            self.queues.insert(queue.address, queue);
        }
        self.listings.insert(address, listing);
    }

    fn open_qp(
        &mut self,
        pass: &Pass,
        probes: Option<&Probes>,
        describer: &mut Describer,
        (core, device): (&IbCore, &Device),
        (index, address): (u64, KernelAddress),
    ) -> ReadResult<Option<Queue>> {
        let listed = core.qp(pass.memory, address)?;
        let (mut info, _) = describer.describe(pass, &self.interfaces, device, &listed);
        if !self.selection.has(&info) {
            return Ok(None);
        }
        info.generation = self
            .generations
            .next(&device.name, index, self.queues.len());
        let driver = pass.node.driver_or_reason(device);
        let (qp, ring) = match &driver {
            Ok(driver) => open_ring(pass, core, *driver, listed),
            Err(reason) => (listed, Err(reason.clone())),
        };
        let counted = match (&driver, probes) {
            (Ok(_), _) if qp.user => Counted::default(),
            (Ok(driver), _) => Counted::qp(device, *driver, probes),
            _ => Counted::default(),
        };
        let mut queue = Queue::new(
            self.new_id(),
            qp.identity.address,
            info,
            pass.t,
            self.passes == 1,
            counted,
        );
        if let (Ok(driver), true) = (&driver, ring.is_ok()) {
            queue.cqs = self.cqs.join_verbs(pass.memory, core, *driver, &qp);
            let offsets = driver.ring_offsets();
            queue.ring_addresses =
                (offsets.hops[0] == ABSENT && offsets.head != ABSENT).then(|| RingAddresses {
                    head: (queue.address + u64::from(offsets.head)).0,
                    tail: (queue.address + u64::from(offsets.tail)).0,
                    width: offsets.width.into(),
                });
        }
        queue.ring = ring;
        queue.qp = Some(Qp {
            qp_type: listed.qp_type,
            ..qp
        });
        Ok(Some(queue))
    }

    fn list_netdev_queues(
        &mut self,
        pass: &Pass,
        probes: Option<&Probes>,
        interface: &Interface,
        is_selected: bool,
    ) -> Result<(), String> {
        let Interface {
            netdev,
            device,
            ipoib,
        } = interface;
        if ipoib.is_some_and(|ipoib| !ipoib.enhanced) {
            return Ok(());
        }
        let is_mlx5 = |known: &Device| known.name == *device && known.module == Some("mlx5_ib");
        if ipoib.is_some() && !pass.devices.unwrap_or_default().iter().any(is_mlx5) {
            return Err("qptrace cannot read this driver's netdev queues".to_owned());
        }
        if pass.node.awaits_netdev_queues() {
            return Ok(());
        }
        let reader = pass.node.mlx5_netdevs.as_ref()?;
        let queues = reader.send_queues(pass.memory, netdev, ipoib.is_some());
        for queue in queues.map_err(|error| format!("cannot list its send queues: {error}"))? {
            let number = u64::from(queue.tx_queue.index) << 32 | u64::from(queue.number);
            self.list(queue.address, (netdev.address, number), |sampler| {
                Ok(is_selected
                    .then(|| sampler.open_netdev_queue(pass, probes, interface, reader, queue)))
            });
        }
        Ok(())
    }

    fn open_netdev_queue(
        &mut self,
        pass: &Pass,
        probes: Option<&Probes>,
        interface: &Interface,
        reader: &Mlx5Netdevs,
        sq: SendQueue,
    ) -> Queue {
        let mut info = netdev_queue_info(interface, sq.tx_queue.index);
        info.generation =
            self.generations
                .next(&interface.netdev.name, sq.tx_queue.index.into(), 0);
        let has_probe = probes.is_some_and(|probes| {
            probes.has(mlx5_netdev::MODULE, |role| matches!(role, Role::Transmit))
        });
        let counted = Counted::packets(has_probe && interface.ipoib.is_some());
        let mut queue = Queue::new(
            self.new_id(),
            sq.address,
            info,
            pass.t,
            self.passes == 1,
            counted,
        );
        let (ring, cq) = reader.open(sq);
        queue.ring = Ok(ring);
        queue.cqs[0] = Some(self.cqs.join(sq.address + reader.cq_member(), cq, false));
        queue.tx_queue = Some(sq.tx_queue);
        queue.ring_addresses = Some(reader.ring_addresses(&sq));
        queue
    }
}

fn netdev_queue_info(interface: &Interface, txq: u32) -> QueueInfo {
    let owner = interface
        .ipoib
        .map_or(mlx5_netdev::MODULE, |_| ipoib::MODULE);
    QueueInfo {
        device: interface.device.clone(),
        port: interface.ipoib.map(|ipoib| ipoib.port),
        owner: Some(owner.to_owned()),
        netdev: Some(interface.netdev.name.clone()),
        txq: Some(txq),
        ..QueueInfo::default()
    }
}

/// The QP that really holds the ring, and its reader.
fn open_ring(
    pass: &Pass,
    core: &IbCore,
    driver: &dyn Driver,
    listed: Qp,
) -> (Qp, Result<Box<dyn SendRing>, String>) {
    let open = || {
        let (mut qp, mut opened) = (listed, driver.open_qp(pass.memory, &listed)?);
        if let OpenedQp::FrontFor(hardware) = opened {
            qp = core.qp(pass.memory, hardware)?;
            opened = driver.open_qp(pass.memory, &qp)?;
        }
        ReadResult::Ok((qp, opened))
    };
    match open() {
        Ok((qp, OpenedQp::Ring(ring))) => (qp, Ok(ring)),
        Ok((qp, OpenedQp::Unobserved(reason))) => (qp, Err(reason.to_owned())),
        Ok((qp, OpenedQp::FrontFor(_))) => (qp, Err("it only leads to another QP".to_owned())),
        Err(error) => (listed, Err(error.to_string())),
    }
}
