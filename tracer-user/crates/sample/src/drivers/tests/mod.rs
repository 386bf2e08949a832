//! The readers, on rings that are built to a real kernel's struct layouts.
//!
//! The layouts come from `layout.json`, which was taken from Debian's 6.12. With `QPTRACE_TEST_BTF`
//! naming a copy of `/sys/kernel/btf` they come from there, as they do in the VM scenario. With
//! `QPTRACE_TEST_SAVE_LAYOUT` set as well, the file is made anew.

mod cxgb4;
mod garbage;
mod large_pages;
mod mlx4;
mod mlx4_user;
mod mlx5;
mod mlx5_user;
mod mthca;
mod rxe;
mod verdicts;

use std::cell::Cell;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::{env, fs};

use qptrace_target::btf::Btf;
use qptrace_target::fake::FakeMemory;
use qptrace_target::{Field, KernelAddress, KernelMemory, Layout, PageSize, ReadResult, Symbols};
use qptrace_trace::{DeviceFault, Qpn, Side, WcStatus};

use super::*;
use crate::rdma::ib_core::{IbCore, Qp, QpType};
use crate::rdma::*;

/// What the tests need besides the readers' own fields. Where a reader knows the adapter's formats
/// by number, the tests write them by the driver's names.
const TEST_FIELDS: [FieldSet; 7] = [
    verdicts::FIELDS,
    mlx5_user::FIELDS,
    mlx5::FIELDS,
    mlx4::FIELDS,
    mthca::FIELDS,
    cxgb4::FIELDS,
    rxe::FIELDS,
];

static LAYOUT: LazyLock<Layout> = LazyLock::new(|| match env::var_os("QPTRACE_TEST_BTF") {
    Some(dir) => layout_from_btf(Path::new(&dir)),
    None => serde_json::from_str(crate::fake::LAYOUT).unwrap(),
});

fn layout_from_btf(dir: &Path) -> Layout {
    let parse = |name, base| Btf::parse(&fs::read(dir.join(name)).unwrap(), base).unwrap();
    let (kernel, mut layout) = (Arc::new(parse("vmlinux", None)), Layout::default());
    for set in field_sets("").chain(&TEST_FIELDS) {
        let btf = match set.module {
            "vmlinux" => kernel.clone(),
            module => Arc::new(parse(module, Some(kernel.clone()))),
        };
        layout.extend(btf.layout(set.paths(), false).iter());
    }
    if env::var_os("QPTRACE_TEST_SAVE_LAYOUT").is_some() {
        let json = serde_json::to_string(&layout)
            .unwrap()
            .replace("},", "},\n");
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/src/drivers/tests/layout.json");
        fs::write(file, json + "\n").unwrap();
    }
    layout
}

fn field(path: &str) -> Field {
    LAYOUT
        .get(path)
        .unwrap_or_else(|| panic!("{path} is not in the layout"))
}

fn open(spec: &DriverSpec, layout: &Layout, page: PageSize) -> Box<dyn Driver> {
    let DriverKind::Verbs(open) = spec.kind else {
        panic!("{} is no verbs driver", spec.module)
    };
    open(layout, &Symbols::default(), page).unwrap()
}

fn core() -> IbCore {
    let symbols = Symbols::parse(
        b"ffffffffc0000000 d devices\t[ib_core]\n",
        &["devices"],
        &[],
    );
    IbCore::new(&LAYOUT, &symbols).unwrap()
}

const RETRY_EXCEEDED: WcStatus = WcStatus(12);
/// The size of the kernel's pages, but for the tests in `large_pages`.
const PAGE: u64 = 4096;

/// Kernel memory with one adapter in it.
struct Node {
    module: &'static str,
    memory: FakeMemory,
    driver: Box<dyn Driver>,
    device: KernelAddress,
}

/// A ring's pages, each the neighbour of no other unless the ring is `direct`.
struct Buffer {
    pages: Vec<KernelAddress>,
    /// The array that describes them.
    list: KernelAddress,
    page_bytes: u64,
}

impl Buffer {
    fn at(&self, offset: u64) -> KernelAddress {
        self.pages[(offset / self.page_bytes) as usize] + offset % self.page_bytes
    }
}

impl Node {
    fn new(module: &'static str, device_struct: &str) -> Self {
        Self::with_page_size(module, device_struct, PageSize::KIB_4)
    }

    fn with_page_size(module: &'static str, device_struct: &str, page: PageSize) -> Self {
        let spec = DRIVERS.iter().find(|spec| spec.module == module).unwrap();
        let memory = FakeMemory::with_page_size(page);

        Self {
            device: memory.allocate(field(device_struct).size as usize),
            driver: open(spec, &LAYOUT, page),
            module,
            memory,
        }
    }

    fn allocate(&self, name: &str) -> KernelAddress {
        self.memory.allocate(field(name).size as usize)
    }

    /// Sets members, which are named by their paths below `parent`.
    fn set(&self, base: KernelAddress, parent: &str, values: &[(&str, u64)]) {
        for (member, value) in values {
            self.memory
                .set(base, field(&format!("{parent}.{member}")), *value);
        }
    }

    fn set_big_endian(&self, base: KernelAddress, parent: &str, values: &[(&str, u64)]) {
        for (member, value) in values {
            let field = field(&format!("{parent}.{member}"));
            self.memory
                .write(base + field, &value.to_be_bytes()[8 - field.width()..]);
        }
    }

    fn buffer(&self, size: u64, direct: bool) -> Buffer {
        let page_bytes = self.memory.platform().page.bytes();
        let count = size.div_ceil(page_bytes);
        let start = self.memory.allocate((count * page_bytes) as usize);
        let place = |page| if direct { page } else { count - 1 - page };
        let pages: Vec<_> = (0..count)
            .map(|page| start + place(page) * page_bytes)
            .collect();
        let list = self.memory.allocate(pages.len() * 16);
        for (index, page) in (0..).zip(&pages) {
            self.memory.set_pointer(list + index * 16, *page);
        }
        Buffer {
            pages,
            list,
            page_bytes,
        }
    }

    /// A QP as the RDMA core's reader gives it, with one CQ for both sides.
    fn qp(&self, [qp, cq]: [KernelAddress; 2], qp_type: QpType, number: u32) -> Qp {
        self.set(
            cq,
            "ib_cq",
            &[
                ("device", self.device.0),
                ("comp_handler", crate::fake::POLLING_HANDLER),
            ],
        );
        let members = [
            ("device", self.device.0),
            ("real_qp", qp.0),
            ("send_cq", cq.0),
            ("recv_cq", cq.0),
            ("qp_num", number.into()),
            ("qp_type", qp_type.0.into()),
        ];
        self.set(qp, "ib_qp", &members);
        core().qp(&self.memory, qp).unwrap()
    }

    fn ring(&self, qp: &Qp) -> Box<dyn SendRing> {
        match self.driver.open_qp(&self.memory, qp).unwrap() {
            OpenedQp::Ring(ring) => ring,
            _ => panic!("the QP has no ring"),
        }
    }

    /// One look at the QP's send ring.
    fn look(&self, qp: &Qp) -> (RingReading, Option<Outstanding>) {
        let mut ring = self.ring(qp);
        (
            ring.read(&self.memory).unwrap(),
            ring.inspect(&self.memory).unwrap(),
        )
    }

    fn cq(&self, qp: &Qp) -> Box<dyn CompletionQueue> {
        self.driver
            .open_cq(&self.memory, qp.send_cq, qp)
            .unwrap()
            .unwrap()
    }

    /// The entries of the QP's CQ that were taken, and those that wait.
    fn completions(&self, qp: &Qp) -> [Vec<Completion>; 2] {
        let cq = self.cq(qp);
        let index = cq.consumer_index(&self.memory).unwrap();
        [
            cq.taken(&self.memory, index, u32::MAX),
            cq.waiting(&self.memory, index),
        ]
        .map(Result::unwrap)
    }

    fn notification(&self, qp: &Qp) -> Notification {
        self.cq(qp).notification(&self.memory).unwrap()
    }

    fn fault(&self) -> Option<DeviceFault> {
        self.driver.health(&self.memory, self.device).unwrap().fault
    }

    /// Head, tail and whether all requests are signaled, as the probes find them.
    fn as_probed(&self, qp: &Qp) -> (u32, u32, bool) {
        let (memory, offsets) = (
            &self.memory as &dyn KernelMemory,
            self.driver.ring_offsets(),
        );
        let word = |base, offset, size| memory.field(base, Field::new(offset, size)).unwrap();
        let hops = offsets
            .hops
            .iter()
            .filter(|hop| **hop != tracer_common::ABSENT);
        let ring = hops.fold(qp.identity.address, |at, hop| {
            KernelAddress(word(at, *hop, 8))
        });
        let signaling = word(qp.identity.address, offsets.signal_all, 4) as u32;
        (
            word(ring, offsets.head, offsets.width) as u32,
            word(ring, offsets.tail, offsets.width) as u32,
            signaling & offsets.signal_all_mask != offsets.signal_on_request,
        )
    }
}

/// Counts the entries that a made-up adapter has written.
#[derive(Default)]
struct Producer(Cell<u32>);

impl Producer {
    fn next(&self) -> u32 {
        self.0.replace(self.0.get().wrapping_add(1))
    }
}

fn outstanding(requests: u32, signaled: u32) -> Option<Outstanding> {
    Some(Outstanding { requests, signaled })
}

fn success(qpn: u32, side: Side) -> Completion {
    Completion {
        qpn: Some(Qpn(qpn)),
        side,
        side_is_a_guess: false,
        error: None,
    }
}

fn failure(qpn: u32, side: Side, status: WcStatus, vendor: Option<u32>) -> Completion {
    Completion {
        error: Some((status, vendor)),
        ..success(qpn, side)
    }
}

#[test]
fn every_field_of_every_driver_is_in_the_kernels_types() {
    let names = DRIVERS
        .iter()
        .filter(|spec| matches!(spec.kind, DriverKind::Verbs(_)))
        .flat_map(|spec| spec.fields)
        .flat_map(|set| set.names);
    let missing: Vec<_> = names.filter(|name| LAYOUT.get(name).is_none()).collect();
    // Only Linux 5.10's event queues have these, and its scenarios read them.
    assert_eq!(
        missing,
        [&"mlx5_eq_comp.core.buf.frags", &"mlx5_eq_comp.core.nent"]
    );
}
