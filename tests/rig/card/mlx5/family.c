// SPDX-License-Identifier: GPL-2.0
/* The card's health, and the entries of its rings. */
#include <rdma/ib_mad.h>
#include "mlx5.h"

static void power_on(void)
{
	init_segment->fw_rev = cpu_to_be32(39 << 16 | 20);
	init_segment->cmdif_rev_fw_sub = cpu_to_be32(5 << 16 | 1);
	reset_command_queue();
}

static bool run_firmware(void)
{
	be32_add_cpu(&init_segment->health_counter, 1);
	init_segment->health.synd = health_syndrome;
	return run_commands();
}

static void leave_bus(void)
{
	memset(&init_segment->health, 0xff, sizeof(init_segment->health));
}

static void power_off(void)
{
	destroy_all_stateless();
	destroy_all_umems();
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
static void fetch_send(const struct qp *qp, struct work_request *request)
{
	const struct mlx5_wqe_ctrl_seg *control = (void *)request->wqe;
	const struct mlx5_av *av = (void *)(control + 1);

	request->slots = 0;
	do {
		memcpy(request->wqe + request->slots * ENTRY_SIZE,
		       send_wqe_at(qp, qp->sq_consumed + request->slots), ENTRY_SIZE);
		request->size = (be32_to_cpu(control->qpn_ds) & 0x3f) * SEGMENT_SIZE;
	} while (++request->slots * ENTRY_SIZE < request->size);
	request->opcode = be32_to_cpu(control->opmod_idx_opcode);
	request->is_signaled = control->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE;
	request->to_qpn = be32_to_cpu(av->dqp_dct) & INDEX_MASK;
	if (qp->is_dc)
		resize_address(request, 0);
	else if (qp->transport == DATAGRAM && request->opcode == OP_SEND)
		resize_address(request, DATAGRAM_HEADER_SIZE);
}

static bool register_mr(const struct work_request *request)
{
	const struct mlx5_wqe_ctrl_seg *control = (void *)request->wqe;
	const struct mlx5_wqe_umr_ctrl_seg *umr = (void *)(control + 1);
	const struct mlx5_mkey_seg *mkey = (void *)(umr + 1);
	const struct mlx5_wqe_data_seg *list = (void *)(mkey + 1);
	size_t bytes = be16_to_cpu(umr->xlt_octowords) * 16;
	struct mr *mr;

	if (request->opcode != MLX5_OPCODE_UMR)
		return false;
	mr = find_mr(be32_to_cpu(control->imm));
	if (!mr || !bytes || mkey->status & MLX5_MKEY_STATUS_FREE)
		return true;
	kfree(mr->pages);
	mr->pages = kmemdup(umr->flags & MLX5_UMR_INLINE ? (const void *)list :
							   phys_to_virt(be64_to_cpu(list->addr)),
			    bytes, GFP_KERNEL);
	mr->start = be64_to_cpu(mkey->start_addr);
	mr->page_shift = mkey->log2_page_size;
	return true;
}

/* Returns the kind of entry. */
static u8 fill_cqe(struct mlx5_cqe64 *cqe, const struct outcome *done)
{
	const struct qp *qp = done->qp;

	cqe->sop_drop_qpn = cpu_to_be32(qp->qpn);
	cqe->wqe_counter = cpu_to_be16(done->index);
	if (done->syndrome) {
		((struct mlx5_err_cqe *)cqe)->syndrome = done->syndrome;
		return done->is_send ? MLX5_CQE_REQ_ERR : MLX5_CQE_RESP_ERR;
	}
	if (done->is_send) {
		cqe->sop_drop_qpn |= cpu_to_be32(done->opcode << 24);
		return MLX5_CQE_REQ;
	}
	cqe->byte_cnt = cpu_to_be32(done->length);
	cqe->slid = cpu_to_be16(1);
	cqe->flags_rqpn = cpu_to_be32(done->from_qpn);
	cqe->immediate = qp->qpn == gsi_qpn ? cpu_to_be32(IB_DEFAULT_PKEY_FULL) : done->immediate;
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
		eqe->data.port.port = 1 << 4;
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
