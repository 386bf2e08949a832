// SPDX-License-Identifier: GPL-2.0
/* The card's health, and the entries of its rings. */
#include "mlx5.h"

#define FENCE_MODES 0xe0

static void power_on(struct hca *hca)
{
	struct mlx5_firmware *firmware = NEW(struct mlx5_firmware);

	xa_init_flags(&firmware->umems, XA_FLAGS_ALLOC);
	xa_init_flags(&firmware->plain_objects, XA_FLAGS_ALLOC);
	hca->firmware = firmware;
	init_segment(hca)->fw_rev = cpu_to_be32(39 << 16 | 20);
	init_segment(hca)->cmdif_rev_fw_sub = cpu_to_be32(5 << 16 | 1);
	reset_command_queue(hca);
}

static bool run_firmware(struct hca *hca)
{
	be32_add_cpu(&init_segment(hca)->health_counter, 1);
	init_segment(hca)->health.synd = hca->faults.health_syndrome;
	return run_commands(hca);
}

static void leave_bus(struct hca *hca)
{
	memset(&init_segment(hca)->health, 0xff, sizeof(init_segment(hca)->health));
}

static void power_off(struct hca *hca)
{
	if (!hca->firmware)
		return;
	xa_destroy(&firmware_of(hca)->plain_objects);
	destroy_all_umems(hca);
	kfree(hca->firmware);
}

/* A short address ends with its LID. */
static void read_address(const struct mlx5_av *av, struct address *address)
{
	*address = (struct address){ .lid = be16_to_cpu(av->rlid) };
	if (!(be32_to_cpu(av->dqp_dct) & MLX5_EXTENDED_UD_AV))
		return;
	address->has_gid = be32_to_cpu(av->grh_gid_fl) & BIT(30);
	address->source_gid_index = be32_to_cpu(av->grh_gid_fl) >> 20;
	memcpy(address->mac, av->rmac, ETH_ALEN);
	memcpy(address->gid, av->rgid, GID_SIZE);
}

/* An address is long or short. The core expects a long one of a datagram, and none of any other. */
static void resize_address(struct work_request *request, int wanted)
{
	struct mlx5_av *av = (void *)(request->wqe + SEGMENT_SIZE);
	int size = be32_to_cpu(av->dqp_dct) & MLX5_EXTENDED_UD_AV ? DATAGRAM_HEADER_SIZE : SEGMENT_SIZE;
	int rest = request->size - SEGMENT_SIZE - size;

	if (rest < 0 || size == wanted)
		return;
	memmove((void *)av + wanted, (void *)av + size, rest);
	request->size += wanted - size;
}

/* A WQE takes as many blocks as it needs, and may wrap. */
static void fetch_send(const struct qp *qp, u16 index, struct work_request *request)
{
	const struct mlx5_wqe_ctrl_seg *control = (void *)request->wqe;
	const struct mlx5_av *av = (void *)(control + 1);

	request->slots = 0;
	do {
		memcpy(request->wqe + request->slots * ENTRY_SIZE,
		       send_wqe_at(qp, index + request->slots), ENTRY_SIZE);
		request->size = (be32_to_cpu(control->qpn_ds) & 0x3f) * SEGMENT_SIZE;
	} while (++request->slots * ENTRY_SIZE < request->size);
	request->opcode = be32_to_cpu(control->opmod_idx_opcode);
	request->is_signaled = control->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE;
	request->to_qpn = be32_to_cpu(av->dqp_dct) & INDEX_MASK;
	request->is_fenced = control->fm_ce_se & FENCE_MODES;
	read_address(av, &request->to);
	if (qp->is_dc)
		resize_address(request, 0);
	else if (qp->transport == DATAGRAM && (request->opcode == OP_SEND || request->opcode == OP_SEND_IMMEDIATE))
		resize_address(request, DATAGRAM_HEADER_SIZE);
}

static bool register_mr(struct hca *hca, const struct work_request *request)
{
	const struct mlx5_wqe_ctrl_seg *control = (void *)request->wqe;
	const struct mlx5_wqe_umr_ctrl_seg *umr = (void *)(control + 1);
	const struct mlx5_mkey_seg *mkey = (void *)(umr + 1);
	const struct mlx5_wqe_data_seg *list = (void *)(mkey + 1);
	size_t bytes = be16_to_cpu(umr->xlt_octowords) * 16;
	struct mr *mr;

	if (request->opcode != MLX5_OPCODE_UMR)
		return false;
	mr = find_mr(hca, be32_to_cpu(control->imm));
	if (!mr || !bytes || mkey->status & MLX5_MKEY_STATUS_FREE)
		return true;
	kfree(mr->pages);
	mr->pages = kmalloc(bytes, GFP_CARD);
	mr->page_count = bytes / sizeof(*mr->pages);
	if (umr->flags & MLX5_UMR_INLINE)
		memcpy(mr->pages, list, bytes);
	else
		read_host_memory(hca, be64_to_cpu(list->addr), mr->pages, bytes);
	mr->start = be64_to_cpu(mkey->start_addr);
	mr->page_shift = mkey->log2_page_size;
	return true;
}

static void describe_sender(struct mlx5_cqe64 *cqe, const struct outcome *done)
{
	const u32 grh_is_in_buffer = BIT(28);
	const u8 has_vlan = 1;
	u32 header_type = done->network == NETWORK_IPV4 ? MLX5_CQE_ROCE_L3_HEADER_TYPE_IPV4 :
			  done->network == NETWORK_IPV6 ? MLX5_CQE_ROCE_L3_HEADER_TYPE_IPV6 :
							  MLX5_CQE_ROCE_L3_HEADER_TYPE_GRH;

	cqe->slid = cpu_to_be16(done->from_lid);
	cqe->flags_rqpn = cpu_to_be32((done->has_grh ? grh_is_in_buffer : 0) | header_type << 24 | done->from_qpn);
	if (done->vlan) {
		cqe->l4_l3_hdr_type = has_vlan;
		cqe->vlan_info = cpu_to_be16(done->vlan);
	}
}

/* Returns the kind of entry. */
static u8 fill_cqe(struct mlx5_cqe64 *cqe, const struct outcome *done)
{
	const struct qp *qp = done->qp;

	cqe->sop_drop_qpn = cpu_to_be32(done->underlay_qpn ?: qp->qpn);
	cqe->wqe_counter = cpu_to_be16(done->index);
	if (done->syndrome) {
		((struct mlx5_err_cqe *)cqe)->syndrome = done->syndrome;
		return done->is_send ? MLX5_CQE_REQ_ERR : MLX5_CQE_RESP_ERR;
	}
	cqe->byte_cnt = cpu_to_be32(done->length);
	if (done->is_send) {
		cqe->sop_drop_qpn |= cpu_to_be32(done->opcode << 24);
		return MLX5_CQE_REQ;
	}
	describe_sender(cqe, done);
	cqe->check_sum = (__force __be16)done->checksum;
	cqe->immediate = qp->is_gsi ? cpu_to_be32(done->pkey) : done->immediate;
	cqe->srqn = cpu_to_be32(qp->has_srq ? qp->srqn : 0);
	if (done->opcode == OP_WRITE_IMMEDIATE)
		return MLX5_CQE_RESP_WR_IMM;
	return done->opcode == OP_SEND_INVALIDATE ? MLX5_CQE_RESP_SEND_INV :
	       done->opcode == OP_SEND_IMMEDIATE  ? MLX5_CQE_RESP_SEND_IMM :
						    MLX5_CQE_RESP_SEND;
}

static void write_cqe(const struct cq *cq, const struct outcome *done)
{
	/* A long entry has its meaning in its second half. */
	size_t end = (cq->produced % BIT(cq->log_size) + 1) * cq->entry_size;
	struct mlx5_cqe64 *slot = ring_at(&cq->ring, end - ENTRY_SIZE);
	struct mlx5_cqe64 cqe = {};
	u8 kind = fill_cqe(&cqe, done);

	memcpy(slot, &cqe, ENTRY_SIZE - 1);
	smp_wmb();
	slot->op_own = kind << 4 | (cq->produced >> cq->log_size & 1);
}

static void write_eqe(const struct eq *eq, const struct event *event)
{
	struct mlx5_eqe *eqe = ring_at(&eq->ring, eq->produced % BIT(eq->log_size) * ENTRY_SIZE);
	__be32 number = cpu_to_be32(event->number);

	eqe->type = event->type;
	eqe->sub_type = event->sub_type;
	memset(&eqe->data, 0, sizeof(eqe->data));
	if (event->type == EVENT_COMPLETION)
		eqe->data.comp.cqn = number;
	else if (event->type == EVENT_COMMAND)
		eqe->data.cmd.vector = number;
	else if (event->type == EVENT_CQ_ERROR)
		eqe->data.cq_err = (struct mlx5_eqe_cq_err){
			.cqn = number, .syndrome = MLX5_CQ_ERROR_SYNDROME_CQ_OVERRUN };
	else if (event->type == EVENT_PORT)
		eqe->data.port.port = event->number << 4;
	else if (event->type == MLX5_EVENT_TYPE_DCT_DRAINED)
		eqe->data.dct.dctn = number;
	else
		eqe->data.qp_srq.qp_srq_n = number;
	smp_wmb();
	eqe->owner = eq->produced >> eq->log_size & 1;
}

const struct family mlx5_family = {
	.name = "mlx5",
	.device = 0x101b,
	.class = PCI_CLASS_NETWORK_ETHERNET,
	.bar_size = SZ_16M,
	.power_on = power_on,
	.run_firmware = run_firmware,
	.leave_bus = leave_bus,
	.power_off = power_off,
	.has_send = send_record_is_ahead,
	.fetch_send = fetch_send,
	.execute_locally = register_mr,
	.next_in_srq = next_in_connectx_srq,
	.write_cqe = write_cqe,
	.read_arm = read_connectx_arm,
	.write_eqe = write_eqe,
};
