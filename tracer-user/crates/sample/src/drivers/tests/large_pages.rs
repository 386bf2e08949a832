//! A kernel with pages of 64 KiB. mlx5, mlx4 and mthca all cut a ring at the kernel's pages,
//! whatever the adapter's page size is. Each ring here is in use on both sides of such a cut.

use super::mlx5_user::umem;
use super::*;

const LARGE: PageSize = PageSize::KIB_64;
const QPN: u32 = 0x248;
const ENTRY: u64 = 64;
/// Even at 32 bytes for each entry, this is more than the drivers keep in one piece.
const ENTRIES: u64 = 16_384;
/// The receive ring comes first in a QP's buffer, and ends within the first page.
const RECEIVE_RING: u64 = 8192;
/// This many requests are outstanding, of which every second is signaled. As many completions wait.
const COUNT: u64 = 200;
/// The requests start 100 entries before the end of the first page.
const FIRST_REQUEST: u64 = (LARGE.bytes() - RECEIVE_RING) / ENTRY - COUNT / 2;
const SEND: u64 = 0x0a;
const READY_TO_SEND: u64 = 3;

/// An adapter with one QP and its CQ, whose pages are not neighbours.
struct Card {
    node: Node,
    qp: Qp,
    requests: Buffer,
    completions: Buffer,
    completion_size: u64,
}

impl Card {
    /// `prefix` begins the names of the driver's structs.
    fn new(module: &'static str, prefix: &str, completion_size: u64) -> Self {
        let node = Node::with_page_size(module, &format!("{prefix}_dev"), LARGE);
        let addresses = ["qp", "cq"].map(|name| node.allocate(&format!("{prefix}_{name}")));
        Self {
            qp: node.qp(addresses, QpType::RC, QPN),
            requests: node.buffer(RECEIVE_RING + ENTRIES * ENTRY, false),
            completions: node.buffer(ENTRIES * completion_size, false),
            completion_size,
            node,
        }
    }

    fn first_completion(&self) -> u64 {
        LARGE.bytes() / self.completion_size - COUNT / 2
    }

    /// The index and the address of each outstanding request, and the flags that it is to have.
    fn request_slots(&self) -> impl Iterator<Item = (u64, KernelAddress, u64)> {
        (FIRST_REQUEST..FIRST_REQUEST + COUNT).map(|index| {
            let flags = if index.is_multiple_of(2) { 0x08 } else { 0 };
            (index, self.requests.at(RECEIVE_RING + index * ENTRY), flags)
        })
    }

    /// The address of each of the CQ's entries, and whether a completion is to wait there.
    fn completion_slots(&self) -> impl Iterator<Item = (KernelAddress, bool)> {
        let waiting = self.first_completion()..self.first_completion() + COUNT;
        (0..ENTRIES).map(move |index| {
            (
                self.completions.at(index * self.completion_size),
                waiting.contains(&index),
            )
        })
    }

    /// Writes mlx5's requests, and completions of the request before them.
    fn fill_as_mlx5(&self) {
        for (index, request, flags) in self.request_slots() {
            let members = [
                ("opmod_idx_opcode", index << 8 | SEND),
                ("qpn_ds", u64::from(QPN) << 8 | 2),
                ("fm_ce_se", flags),
            ];
            self.node
                .set_big_endian(request, "mlx5_wqe_ctrl_seg", &members);
        }
        for (entry, is_waiting) in self.completion_slots() {
            let members = [
                ("sop_drop_qpn", QPN.into()),
                ("wqe_counter", FIRST_REQUEST - 1),
                ("op_own", if is_waiting { 0 } else { 0xf0 }),
            ];
            self.node.set_big_endian(entry, "mlx5_cqe64", &members);
        }
    }

    #[track_caller]
    fn assert_is_read(&self) {
        let (_, requests) = self.node.look(&self.qp);
        assert_eq!(requests, outstanding(COUNT as u32, COUNT as u32 / 2));
        let [_, waiting] = self.node.completions(&self.qp);
        assert_eq!(waiting, vec![success(QPN, Side::Send); COUNT as usize]);
    }
}

/// Fills in an `mlx5_frag_buf_ctrl` as a kernel with pages of this size does.
fn describe(node: &Node, control: KernelAddress, buffer: &Buffer, offset: u64, page: PageSize) {
    let members = [
        ("frags", buffer.list.0),
        ("sz_m1", ENTRIES - 1),
        ("strides_offset", offset / ENTRY),
        ("log_stride", 6),
        ("log_frag_strides", u64::from(page.shift()) - 6),
    ];
    node.set(control, "mlx5_frag_buf_ctrl", &members);
}

#[test]
fn mlx5s_fragments_are_the_kernels_pages() {
    let card = Card::new("mlx5_ib", "mlx5_ib", ENTRY);
    let (node, qp, cq) = (&card.node, card.qp.identity.address, card.qp.send_cq);
    let send_ring = qp + field("mlx5_ib_qp.sq.fbc");
    describe(node, send_ring, &card.requests, RECEIVE_RING, LARGE);
    describe(
        node,
        cq + field("mlx5_ib_cq.buf.fbc"),
        &card.completions,
        0,
        LARGE,
    );
    let members = [
        ("max_post", ENTRIES),
        ("head", COUNT),
        ("last_poll", FIRST_REQUEST),
        ("cur_post", FIRST_REQUEST + COUNT),
    ];
    node.set(qp, "mlx5_ib_qp.sq", &members);
    let members = [
        ("ibcq.cqe", ENTRIES - 1),
        ("mcq.cons_index", card.first_completion()),
    ];
    node.set(cq, "mlx5_ib_cq", &members);
    card.fill_as_mlx5();
    card.assert_is_read();

    describe(
        node,
        send_ring,
        &card.requests,
        RECEIVE_RING,
        PageSize::KIB_4,
    );
    let mut ring = node.ring(&card.qp);
    ring.read(&node.memory).unwrap();
    assert!(
        ring.inspect(&node.memory).is_err(),
        "these are not this kernel's pages"
    );
}

#[test]
fn a_process_has_whole_kernel_pages_pinned_for_its_rings_and_records() {
    let mut card = Card::new("mlx5_ib", "mlx5_ib", ENTRY);
    let (node, qp, cq) = (&card.node, card.qp.identity.address, card.qp.send_cq);
    let records = node.memory.allocate(LARGE.bytes() as usize);
    let record_page = node.allocate("mlx5_ib_user_db_page");
    node.set(
        record_page,
        "mlx5_ib_user_db_page",
        &[("umem", umem(node, &[records]).0)],
    );
    // Both records lie past the first 4 KiB of their page.
    let (qp_record, cq_record) = (0x5040, 0x9080);
    for (record, offset) in [
        (qp + field("mlx5_ib_qp.db"), qp_record),
        (cq + field("mlx5_ib_cq.db"), cq_record),
    ] {
        let members = [
            ("u.user_page", record_page.0),
            ("dma", 0xfee0_0000 + offset),
        ];
        node.set(record, "mlx5_db", &members);
    }
    node.memory.write(
        records + qp_record + 4,
        &((FIRST_REQUEST + COUNT) as u32).to_be_bytes(),
    );
    node.memory.write(
        records + cq_record,
        &(card.first_completion() as u32).to_be_bytes(),
    );

    // The QP's buffer starts within its first page.
    let buffer = umem(node, &card.requests.pages);
    node.set(
        buffer,
        "ib_umem",
        &[("address", 0x5555_0000 + RECEIVE_RING)],
    );
    let members = [
        ("ibqp.uobject", node.allocate("ib_uobject").0),
        ("state", READY_TO_SEND),
        ("trans_qp.base.ubuffer.umem", buffer.0),
        ("sq.wqe_cnt", ENTRIES),
    ];
    node.set(qp, "mlx5_ib_qp", &members);
    let members = [
        ("buf.umem", umem(node, &card.completions.pages).0),
        ("ibcq.cqe", ENTRIES - 1),
        ("cqe_size", ENTRY),
    ];
    node.set(cq, "mlx5_ib_cq", &members);
    card.qp = node.qp([qp, cq], QpType::RC, QPN);
    card.fill_as_mlx5();
    card.assert_is_read();
}

#[test]
fn mlx4s_lists_are_of_the_kernels_pages() {
    let card = Card::new("mlx4_ib", "mlx4_ib", ENTRY);
    let (node, qp, cq) = (&card.node, card.qp.identity.address, card.qp.send_cq);
    for (address, buffer) in [
        (qp + field("mlx4_ib_qp.buf"), &card.requests),
        (cq + field("mlx4_ib_cq.buf.buf"), &card.completions),
    ] {
        let members = [
            ("nbufs", buffer.pages.len() as u64),
            ("page_list", buffer.list.0),
        ];
        node.set(address, "mlx4_buf", &members);
    }
    let members = [
        ("wqe_cnt", ENTRIES),
        ("max_post", ENTRIES - 33),
        ("wqe_shift", 6),
        ("offset", RECEIVE_RING),
        ("tail", FIRST_REQUEST),
        ("head", FIRST_REQUEST + COUNT),
    ];
    node.set(qp, "mlx4_ib_qp.sq", &members);
    let members = [
        ("ibcq.cqe", ENTRIES - 1),
        ("buf.entry_size", ENTRY),
        ("mcq.cons_index", card.first_completion()),
    ];
    node.set(cq, "mlx4_ib_cq", &members);
    for (_, request, flags) in card.request_slots() {
        let members = [("owner_opcode", SEND), ("srcrb_flags", flags)];
        node.set_big_endian(request, "mlx4_wqe_ctrl_seg", &members);
    }
    for (entry, is_waiting) in card.completion_slots() {
        let last_byte = if is_waiting { 0x40 | SEND } else { 0xcc };
        let members = [("vlan_my_qpn", QPN.into()), ("owner_sr_opcode", last_byte)];
        node.set_big_endian(entry + 32, "mlx4_cqe", &members);
    }
    card.assert_is_read();
}

#[test]
fn mthcas_lists_are_of_the_kernels_pages() {
    let card = Card::new("ib_mthca", "mthca", 32);
    let node = &card.node;
    let members = [
        ("sq_policy", 1),
        ("sq.max", ENTRIES),
        ("sq.wqe_shift", 6),
        ("sq.head", COUNT),
        ("sq.last_comp", FIRST_REQUEST - 1),
        ("send_wqe_offset", RECEIVE_RING),
        ("queue.page_list", card.requests.list.0),
    ];
    node.set(card.qp.identity.address, "mthca_qp", &members);
    let members = [
        ("ibcq.cqe", ENTRIES - 1),
        ("cons_index", card.first_completion()),
        ("buf.queue.page_list", card.completions.list.0),
    ];
    node.set(card.qp.send_cq, "mthca_cq", &members);
    for (_, request, flags) in card.request_slots() {
        node.set_big_endian(request, "mthca_next_seg", &[("flags", flags)]);
    }
    for (entry, is_waiting) in card.completion_slots() {
        let owner = if is_waiting { 0 } else { 0x80 };
        let members = [
            ("my_qpn", QPN.into()),
            ("opcode", SEND),
            ("is_send", 0x80),
            ("owner", owner),
        ];
        node.set_big_endian(entry, "mthca_cqe", &members);
    }
    card.assert_is_read();
}
