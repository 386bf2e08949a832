//! An mlx5 adapter with any number of QPs, laid out in memory as Debian's 6.12 would have it.

use qptrace_sample::fake;
use qptrace_sample::rdma::ib_core::{QpType, Table};
use qptrace_target::fake::{FakeMemory, FakeTarget};
use qptrace_target::xarray::Xarrays;
use qptrace_target::{Field, KernelAddress, Layout};

/// Every ring and every CQ has this many entries.
const ENTRIES: u32 = 16;
const ENTRY_BYTES: usize = 64;
const FIRST_QPN: u32 = 64;
const MLX5_DRIVER_ID: u64 = 1;
const READY_TO_SEND: u64 = 3;
const SEND: u32 = 0x0a;
const SIGNALED: u8 = 8;
const NEVER_WRITTEN: u8 = 0xf0;
#[cfg(test)]
const REQUEST_ERROR: u32 = 0xd0;
#[cfg(test)]
const RETRIES_EXCEEDED: u32 = 0x15;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub qps: usize,
    pub qps_per_cq: usize,
    /// Where the index of every ring and CQ starts.
    pub first_index: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Success,
    #[cfg(test)]
    Error,
}

struct Qp {
    number: u32,
    address: KernelAddress,
    requests: KernelAddress,
    /// The index of the next request to be posted.
    head: u32,
    /// The index of the next request that the adapter will complete.
    completed: u32,
    #[cfg(test)]
    is_listed: bool,
}

struct Cq {
    address: KernelAddress,
    entries: KernelAddress,
    /// The indexes of the next entry to be written, and of the next to be polled.
    written: u32,
    polled: u32,
}

/// The members that traffic changes. Looking them up for each request would be slow.
struct Indexes {
    heads: [Field; 2],
    tails: [Field; 2],
    consumer_index: Field,
}

pub struct Adapter {
    pub(super) memory: FakeMemory,
    layout: Layout,
    indexes: Indexes,
    shape: Shape,
    /// The RDMA core's table of devices, and the device's table of QPs.
    devices: KernelAddress,
    qp_table: KernelAddress,
    qps: Vec<Qp>,
    cqs: Vec<Cq>,
}

fn entry_at(ring: KernelAddress, index: u32) -> KernelAddress {
    ring + u64::from(index % ENTRIES) * ENTRY_BYTES as u64
}

impl Adapter {
    /// Each QP gets a CQ to itself, which is the most that there can be to read for it.
    pub fn new(qps: u32) -> Self {
        Self::of_shape(Shape {
            qps: qps as usize,
            qps_per_cq: 1,
            first_index: 0,
        })
    }

    pub fn of_shape(shape: Shape) -> Self {
        let memory = FakeMemory::default();
        let layout: Layout = serde_json::from_str(fake::LAYOUT).unwrap();
        let field = |path| layout.get(path).unwrap();
        let table_size = u64::from(field("rdma_restrack_root").size);
        let tables = memory.allocate(16 * table_size as usize);
        let mut adapter = Self {
            indexes: Indexes {
                heads: ["mlx5_ib_qp.sq.head", "mlx5_ib_qp.sq.cur_post"].map(field),
                tails: ["mlx5_ib_qp.sq.tail", "mlx5_ib_qp.sq.last_poll"].map(field),
                consumer_index: field("mlx5_ib_cq.mcq.cons_index"),
            },
            layout,
            shape,
            devices: memory.allocate(64),
            qp_table: tables + Table::Qps as u64 * table_size,
            memory,
            // Lists that grew step by step would leave free memory for the measured run to use.
            qps: Vec::with_capacity(shape.qps),
            cqs: Vec::with_capacity(shape.qps),
        };
        let device = adapter.add_device(tables);
        for index in 0..shape.qps {
            adapter.add_qp(device, index);
        }
        adapter.list_qps(adapter.qps.iter());
        adapter
    }

    /// Returns the address of the `mlx5_ib_dev`.
    #[cfg(test)]
    pub(super) fn device(&self) -> KernelAddress {
        self.xarrays().entries(&self.memory, self.devices).unwrap()[0].1
    }

    pub fn target(&self) -> FakeTarget {
        FakeTarget {
            device_names: vec!["mlx5_0".to_owned()],
            ..fake::target(&self.memory, &self.layout, self.devices, "mlx5_ib")
        }
    }

    pub(super) fn field(&self, path: &str) -> Field {
        self.layout.get(path).unwrap()
    }

    pub(super) fn allocate(&self, name: &str) -> KernelAddress {
        self.memory.allocate(self.field(name).size as usize)
    }

    pub(super) fn set(&self, base: KernelAddress, path: &str, value: u64) {
        self.memory.set(base, self.field(path), value);
    }

    fn xarrays(&self) -> Xarrays {
        Xarrays::resolve(&self.layout).unwrap()
    }

    fn add_device(&self, tables: KernelAddress) -> KernelAddress {
        let [device, core] = ["mlx5_ib_dev", "mlx5_core_dev"].map(|name| self.allocate(name));
        self.memory
            .write(device + self.field("ib_device.name"), b"mlx5_0");
        self.set(device, "ib_device.res", tables.0);
        self.set(device, "ib_device.ops.driver_id", MLX5_DRIVER_ID);
        self.set(device, "mlx5_ib_dev.mdev", core.0);
        self.xarrays()
            .build(&self.memory, self.devices, &[(0, device)]);
        device
    }

    fn list_qps<'a>(&self, qps: impl Iterator<Item = &'a Qp>) {
        let entry = self.field("ib_qp.res");
        let entries: Vec<_> = qps
            .map(|qp| (qp.number.into(), qp.address + entry))
            .collect();
        self.xarrays().build(&self.memory, self.qp_table, &entries);
    }

    fn make_ring(&self, control: KernelAddress, fill: u8) -> KernelAddress {
        let bytes = [fill; ENTRIES as usize * ENTRY_BYTES];
        let [pages, ring] = [16, bytes.len()].map(|size| self.memory.allocate(size));
        self.memory.write(ring, &bytes);
        self.memory.set_pointer(pages, ring);
        self.set(control, "mlx5_frag_buf_ctrl.frags", pages.0);
        self.set(control, "mlx5_frag_buf_ctrl.sz_m1", (ENTRIES - 1).into());
        self.set(control, "mlx5_frag_buf_ctrl.log_stride", 6);
        self.set(control, "mlx5_frag_buf_ctrl.log_frag_strides", 6);
        ring
    }

    fn make_cq(&self, device: KernelAddress) -> Cq {
        let address = self.allocate("mlx5_ib_cq");
        let first_index = self.shape.first_index;
        self.set(address, "ib_cq.device", device.0);
        self.set(address, "ib_cq.comp_handler", fake::POLLING_HANDLER);
        self.set(address, "mlx5_ib_cq.ibcq.cqe", (ENTRIES - 1).into());
        self.memory
            .set(address, self.indexes.consumer_index, first_index.into());
        Cq {
            address,
            entries: self.make_ring(address + self.field("mlx5_ib_cq.buf.fbc"), NEVER_WRITTEN),
            written: first_index,
            polled: first_index,
        }
    }

    fn add_qp(&mut self, device: KernelAddress, index: usize) {
        let address = self.allocate("mlx5_ib_qp");
        if index.is_multiple_of(self.shape.qps_per_cq) {
            self.cqs.push(self.make_cq(device));
        }
        let cq = self.cqs[index / self.shape.qps_per_cq].address;
        let number = FIRST_QPN + index as u32;
        for (path, value) in [
            ("ib_qp.device", device.0),
            ("ib_qp.real_qp", address.0),
            ("ib_qp.send_cq", cq.0),
            ("ib_qp.recv_cq", cq.0),
            ("ib_qp.qp_num", number.into()),
            ("ib_qp.qp_type", QpType::RC.0.into()),
            ("ib_qp.port", 1),
            ("mlx5_ib_qp.state", READY_TO_SEND),
            ("mlx5_ib_qp.sq.max_post", ENTRIES.into()),
        ] {
            self.set(address, path, value);
        }
        let first_index = self.shape.first_index;
        for field in self.indexes.heads.into_iter().chain(self.indexes.tails) {
            self.memory.set(address, field, first_index.into());
        }
        self.qps.push(Qp {
            number,
            address,
            requests: self.make_ring(address + self.field("mlx5_ib_qp.sq.fbc"), 0),
            head: first_index,
            completed: first_index,
            #[cfg(test)]
            is_listed: true,
        });
    }

    /// Posts signaled requests on this share of the QPs, and completes and polls all but the last
    /// `left` on each.
    pub fn work(&mut self, percent: u32, posts: u32, left: u32) {
        for index in 0..self.qps.len() {
            if self.qps[index].number % 100 < percent {
                self.post(index, posts);
                self.complete(index, left, Outcome::Success);
                self.poll(index);
            }
        }
    }

    /// Posts signaled requests, as far as the QP's share of its CQ has room for their completions.
    pub fn post(&mut self, index: usize, count: u32) {
        let cq = &self.cqs[index / self.shape.qps_per_cq];
        let qp = &mut self.qps[index];
        let used = qp.head.wrapping_sub(qp.completed) + cq.written.wrapping_sub(cq.polled);
        let room = ((ENTRIES - 1) / self.shape.qps_per_cq as u32).saturating_sub(used);
        for _ in 0..count.min(room) {
            let control = [
                (qp.head & 0xffff) << 8 | SEND,
                qp.number << 8 | 1,
                SIGNALED.into(),
            ];
            self.memory.write(
                entry_at(qp.requests, qp.head),
                control.map(u32::to_be_bytes).as_flattened(),
            );
            qp.head = qp.head.wrapping_add(1);
        }
        for field in self.indexes.heads {
            self.memory.set(qp.address, field, qp.head.into());
        }
    }

    /// Writes a completion for each of the QP's requests but the last `left`.
    pub fn complete(&mut self, index: usize, left: u32, outcome: Outcome) {
        let cq = &mut self.cqs[index / self.shape.qps_per_cq];
        let qp = &mut self.qps[index];
        let (syndrome, kind) = match outcome {
            Outcome::Success => (0, 0),
            #[cfg(test)]
            Outcome::Error => (RETRIES_EXCEEDED, REQUEST_ERROR),
        };
        while qp.head.wrapping_sub(qp.completed) > left {
            let lap = cq.written / ENTRIES % 2;
            let last_words = [
                syndrome,
                SEND << 24 | qp.number,
                qp.completed << 16 | kind | lap,
            ];
            let last_words = last_words.map(u32::to_be_bytes);
            self.memory.write(
                entry_at(cq.entries, cq.written) + 52,
                last_words.as_flattened(),
            );
            cq.written = cq.written.wrapping_add(1);
            qp.completed = qp.completed.wrapping_add(1);
        }
    }

    /// Empties the QP's CQ, which moves the tail of every QP that uses that CQ.
    pub fn poll(&mut self, index: usize) {
        let per_cq = self.shape.qps_per_cq;
        let cq = &mut self.cqs[index / per_cq];
        cq.polled = cq.written;
        self.memory
            .set(cq.address, self.indexes.consumer_index, cq.polled.into());
        for qp in self.qps.iter().skip(index / per_cq * per_cq).take(per_cq) {
            for field in self.indexes.tails {
                self.memory.set(qp.address, field, qp.completed.into());
            }
        }
    }

    /// Takes the QP out of the kernel's table, or puts it back.
    #[cfg(test)]
    pub fn close_or_open(&mut self, index: usize) {
        self.qps[index].is_listed = !self.qps[index].is_listed;
        self.list_qps(self.qps.iter().filter(|qp| qp.is_listed));
    }
}
