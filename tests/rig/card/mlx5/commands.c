// SPDX-License-Identifier: GPL-2.0
/* The firmware's command queue. */
#include "mlx5.h"

#define LOG_SLOT_SIZE 6
#define INLINE_BYTES 16
#define FIRST_UAR 8
#define UARS (SMALL_BAR_SIZE / PAGE_SIZE - FIRST_UAR)

static u8 in[MAX_MESSAGE], out[MAX_MESSAGE];

HCA_COUNT(refused_commands, refused_commands, "mlx5: firmware commands that were refused");

void reset_command_queue(struct hca *hca)
{
	init_segment(hca)->cmdq_addr_l_sz = cpu_to_be32(LOG_COMMAND_SLOTS << 4 | LOG_SLOT_SIZE);
}

/* Returns the new object's number, or 0 if the command creates nothing. */
static int create(struct hca *hca, u16 opcode)
{
	switch (opcode) {
	case MLX5_CMD_OP_CREATE_EQ:
		return create_eq(hca, in);
	case MLX5_CMD_OP_CREATE_CQ:
		return create_cq(hca, in);
	case MLX5_CMD_OP_CREATE_QP:
		return create_qp(hca, in);
	case MLX5_CMD_OP_CREATE_DCT:
		return create_dct(hca, in);
	case MLX5_CMD_OP_CREATE_UMEM:
		return create_umem(hca, in);
	case MLX5_CMD_OP_CREATE_SQ:
		return create_netdev_sq(hca, in);
	case MLX5_CMD_OP_CREATE_RQ:
		return create_netdev_rq(hca, in);
	case MLX5_CMD_OP_CREATE_TIS:
		return create_plain_object(hca, MLX5_GET(create_tis_in, in, ctx.underlay_qpn));
	case MLX5_CMD_OP_CREATE_RMP:
		return create_srq(hca, in);
	case MLX5_CMD_OP_CREATE_MKEY:
		return create_mr(hca, in);
	case MLX5_CMD_OP_ALLOC_UAR:
		/* The card never reads these pages, so their owners can share them. */
		return FIRST_UAR + firmware_of(hca)->uars++ % UARS;
	case MLX5_CMD_OP_CREATE_UCTX:
	case MLX5_CMD_OP_ALLOC_PD:
	case MLX5_CMD_OP_ALLOC_XRCD:
	case MLX5_CMD_OP_ALLOC_TRANSPORT_DOMAIN:
	case MLX5_CMD_OP_CREATE_XRC_SRQ:
	case MLX5_CMD_OP_CREATE_RQT:
	case MLX5_CMD_OP_CREATE_TIR:
	case MLX5_CMD_OP_CREATE_FLOW_TABLE:
	case MLX5_CMD_OP_CREATE_FLOW_GROUP:
	case MLX5_CMD_OP_ALLOC_FLOW_COUNTER:
		return create_plain_object(hca, 0);
	}
	return 0;
}

static void destroy(struct hca *hca, u16 opcode, u32 number)
{
	switch (opcode) {
	case MLX5_CMD_OP_DESTROY_EQ:
		destroy_object(hca, &hca->eqs, number);
		break;
	case MLX5_CMD_OP_DESTROY_CQ:
		destroy_object(hca, &hca->cqs, number);
		break;
	case MLX5_CMD_OP_DESTROY_UMEM:
		destroy_umem(hca, number);
		break;
	case MLX5_CMD_OP_DESTROY_QP:
	case MLX5_CMD_OP_DESTROY_DCT:
	case MLX5_CMD_OP_DESTROY_SQ:
		destroy_object(hca, &hca->qps, number);
		break;
	case MLX5_CMD_OP_DESTROY_RQ:
		if (shape.has_fabric)
			destroy_object(hca, &hca->qps, number);
		else
			destroy_plain_object(hca, number);
		break;
	case MLX5_CMD_OP_DESTROY_RMP:
		destroy_object(hca, &hca->srqs, number);
		break;
	case MLX5_CMD_OP_DESTROY_MKEY:
		destroy_object(hca, &hca->mrs, number);
		break;
	case MLX5_CMD_OP_DESTROY_UCTX:
	case MLX5_CMD_OP_DEALLOC_PD:
	case MLX5_CMD_OP_DEALLOC_XRCD:
	case MLX5_CMD_OP_DEALLOC_TRANSPORT_DOMAIN:
	case MLX5_CMD_OP_DEALLOC_FLOW_COUNTER:
	case MLX5_CMD_OP_DESTROY_XRC_SRQ:
	case MLX5_CMD_OP_DESTROY_RQT:
	case MLX5_CMD_OP_DESTROY_TIR:
	case MLX5_CMD_OP_DESTROY_TIS:
		destroy_plain_object(hca, number);
		break;
	case MLX5_CMD_OP_DESTROY_FLOW_TABLE:
		destroy_plain_object(hca, MLX5_GET(destroy_flow_table_in, in, table_id));
		break;
	case MLX5_CMD_OP_DESTROY_FLOW_GROUP:
		destroy_plain_object(hca, MLX5_GET(destroy_flow_group_in, in, group_id));
		break;
	}
}

static void describe_firmware(const struct hca *hca, u16 opcode)
{
	switch (opcode) {
	case MLX5_CMD_OP_QUERY_ISSI:
		MLX5_SET(query_issi_out, out, supported_issi_dw0, 2);
		break;
	case MLX5_CMD_OP_QUERY_HCA_CAP:
		query_capabilities(hca, MLX5_GET(query_hca_cap_in, in, op_mod) >> 1,
				   MLX5_ADDR_OF(query_hca_cap_out, out, capability));
		break;
	case MLX5_CMD_OP_QUERY_SPECIAL_CONTEXTS:
		MLX5_SET(query_special_contexts_out, out, resd_lkey, LOCAL_LKEY);
		break;
	}
}

/* The status with which the firmware turns this command down, or 0. */
static u8 refusal(const struct faults *faults, u16 opcode)
{
	u16 register_id = MLX5_GET(access_register_in, in, register_id);

	switch (opcode) {
	case MLX5_CMD_OP_ACCESS_REG:
		if (register_id == faults->refuse_register)
			return MLX5_CMD_STAT_BAD_OP_ERR;
		if (register_id != MLX5_REG_PPCNT)
			return 0;
		fallthrough;
	case MLX5_CMD_OP_QUERY_VPORT_COUNTER:
	case MLX5_CMD_OP_QUERY_Q_COUNTER:
		return faults->refuse_counters ? MLX5_CMD_STAT_BAD_OP_ERR : 0;
	case MLX5_CMD_OP_CREATE_SQ:
		return faults->refuse_sqs ? MLX5_CMD_STAT_NO_RES_ERR : 0;
	}
	return 0;
}

/* A command that nothing here knows is answered with zeros, which means success. */
static void run_command(struct hca *hca, u16 opcode)
{
	/* Nearly every command names its object, and returns a new one, in the third word. */
	u32 number = BE32(in, 8) & INDEX_MASK;
	struct qp *qp = xa_load(&hca->qps, number);
	u8 status = refusal(&hca->faults, opcode);

	hca->commands++;
	if (status) {
		hca->refused_commands++;
		MLX5_SET(enable_hca_out, out, status, status);
		return;
	}
	PUT32(out, 8, create(hca, opcode));
	if (qp && opcode == MLX5_CMD_OP_QUERY_QP)
		query_qp(qp, out);
	else if (qp)
		modify_qp(qp, opcode, in);
	destroy(hca, opcode, number);
	describe_firmware(hca, opcode);
	run_port_command(hca, opcode, in, out);
	run_counter_command(hca, opcode, in, out);
}

static void copy_mailboxes(struct hca *hca, u8 *buffer, __be64 next, int length, bool to_host)
{
	const int size = MLX5_CMD_DATA_BLOCK_SIZE;

	for (; length > 0; length -= size, buffer += size) {
		struct mlx5_cmd_prot_block *block = host_memory(hca, be64_to_cpu(next));

		memcpy(to_host ? block->data : buffer, to_host ? buffer : block->data, size);
		next = block->next;
	}
}

/* Returns false if the command has closed the queue. */
static bool run_slot(struct hca *hca, struct mlx5_cmd_layout *slot, int index)
{
	struct event done = { .type = EVENT_COMMAND, .number = BIT(index) };
	int in_length = be32_to_cpu(slot->inlen), out_length = be32_to_cpu(slot->outlen);
	u16 opcode = be16_to_cpup((void *)slot->in);
	/* A function gives this command for each of its VFs too. */
	bool closes_queue = opcode == MLX5_CMD_OP_DISABLE_HCA && !MLX5_GET(disable_hca_in, slot->in, function_id);
	/* The driver polls for the command that creates its first EQ. */
	bool wants_event = !xa_empty(&hca->eqs);

	if (max(in_length, out_length) > MAX_MESSAGE - 2 * MLX5_CMD_DATA_BLOCK_SIZE) {
		MLX5_SET(enable_hca_out, slot->out, status, MLX5_CMD_STAT_LIM_ERR);
	} else {
		memcpy(in, slot->in, INLINE_BYTES);
		copy_mailboxes(hca, in + INLINE_BYTES, slot->in_ptr, in_length - INLINE_BYTES, false);
		memset(out, 0, out_length + MLX5_CMD_DATA_BLOCK_SIZE);
		run_command(hca, opcode);
		memcpy(slot->out, out, INLINE_BYTES);
		copy_mailboxes(hca, out + INLINE_BYTES, slot->out_ptr, out_length - INLINE_BYTES, true);
	}
	/* The driver's write erased the queue's geometry, and it is about to free the queue. */
	if (closes_queue)
		reset_command_queue(hca);
	smp_wmb();
	slot->status_own = 0;
	if (wants_event)
		raise_event(hca, &done);
	return !closes_queue;
}

/* Returns whether it ran any command. */
bool run_commands(struct hca *hca)
{
	unsigned long *first_seen = firmware_of(hca)->first_seen;
	u32 low = be32_to_cpu(READ_ONCE(init_segment(hca)->cmdq_addr_l_sz)), doorbell;
	struct mlx5_cmd_layout *slots;
	bool worked = false;
	int i;

	if (low < PAGE_SIZE)
		return false;
	slots = host_memory(hca, (u64)be32_to_cpu(init_segment(hca)->cmdq_addr_h) << 32 | (low & PAGE_MASK));
	doorbell = be32_to_cpu(xchg(&init_segment(hca)->cmd_dbell, 0));
	for (i = 0; i < BIT(LOG_COMMAND_SLOTS); i++) {
		if (!(READ_ONCE(slots[i].status_own) & 1))
			continue;
		/* The doorbell is plain RAM, so one ring can overwrite another: go by age then. */
		first_seen[i] = first_seen[i] ?: jiffies;
		if (!(doorbell & BIT(i)) && time_before(jiffies, first_seen[i] + HZ / 20))
			continue;
		first_seen[i] = 0;
		worked = true;
		if (!run_slot(hca, &slots[i], i))
			break;
	}
	return worked;
}
