// SPDX-License-Identifier: GPL-2.0
/*
 * A QP's context, as QUERY_QP and the resource dump give it. The driver's header has the fields'
 * names and places, and not their meaning, so what the counters count here is our reading of those.
 */
#include "mlx5.h"

#define MENU 0xffff
#define INFO 0xfffe
#define COMMAND 0xfffa
#define TERMINATE 0xfffb
#define QP_SEGMENT 0x1030 /* the firmware's choice: the driver looks it up in the menu */
#define RETRIES 7

static bool no_dump, loses_acks;
module_param(no_dump, bool, 0644);
MODULE_PARM_DESC(no_dump, "mlx5: dump no QP's context");
module_param(loses_acks, bool, 0644);
MODULE_PARM_DESC(loses_acks, "mlx5: a stalled QP's context says that it has sent all, and is retrying");

static unsigned long dumps;
module_param(dumps, ulong, 0444);
MODULE_PARM_DESC(dumps, "mlx5: QP contexts dumped");

/* Each block of the ring is one packet. */
void query_qp(const struct qp *qp, void *out)
{
	void *context = MLX5_ADDR_OF(query_qp_out, out, qpc);
	u16 posted = qp->send_record ? be32_to_cpu(READ_ONCE(*qp->send_record)) : 0;
	u16 unanswered = loses_acks && is_stalled(qp) ? posted - qp->sq_consumed : 0;
	static unsigned int retries;

	MLX5_SET(qpc, context, state, qp->state);
	MLX5_SET(qpc, context, st, qp->is_dc ? MLX5_QP_ST_DCI :
				   qp->transport == CONNECTED ? MLX5_QP_ST_RC : MLX5_QP_ST_UD);
	MLX5_SET(qpc, context, log_sq_size, qp->log_sq);
	MLX5_SET(qpc, context, cqn_snd, qp->send_cqn);
	MLX5_SET(qpc, context, remote_qpn, qp->peer_qpn);
	MLX5_SET(qpc, context, primary_address_path.rlid, qp->peer_lid);
	MLX5_SET(qpc, context, sw_sq_wqebb_counter, posted);
	MLX5_SET(qpc, context, hw_sq_wqebb_counter, (u16)(qp->sq_consumed + unanswered));
	MLX5_SET(qpc, context, next_send_psn, qp->sq_consumed + unanswered);
	MLX5_SET(qpc, context, last_acked_psn, (qp->sq_consumed - 1) & INDEX_MASK);
	MLX5_SET(qpc, context, retry_count, RETRIES);
	MLX5_SET(qpc, context, cur_retry_count, unanswered ? retries++ % RETRIES : RETRIES);
}

/* Appends a segment of zeros under its header. */
static void *add_segment(void **end, u16 type, size_t bytes)
{
	void *segment = *end;

	memset(segment, 0, bytes);
	MLX5_SET(resource_dump_segment_header, segment, length_dw, bytes / 4);
	MLX5_SET(resource_dump_segment_header, segment, segment_type, type);
	*end += bytes;
	return segment;
}

static void add_menu(void **end)
{
	void *menu = add_segment(end, MENU, MLX5_ST_SZ_BYTES(resource_dump_menu_segment) +
					    MLX5_ST_SZ_BYTES(resource_dump_menu_record));
	void *record = MLX5_ADDR_OF(resource_dump_menu_segment, menu, record);

	MLX5_SET(resource_dump_menu_segment, menu, num_of_records, 1);
	MLX5_SET(resource_dump_menu_record, record, segment_type, QP_SEGMENT);
	strscpy(MLX5_ADDR_OF(resource_dump_menu_record, record, segment_name), "PRM_QUERY_QP", 16);
}

static void add_qp(void **end, const struct qp *qp)
{
	void *segment = add_segment(end, QP_SEGMENT, MLX5_ST_SZ_BYTES(resource_dump_resource_segment) +
						     MLX5_ST_SZ_BYTES(query_qp_out));

	MLX5_SET(resource_dump_resource_segment, segment, index1, qp->qpn);
	query_qp(qp, MLX5_ADDR_OF(resource_dump_resource_segment, segment, payload));
	dumps++;
}

/* Fills the driver's page, and answers with how much of it. */
void dump_resource(void *request, void *answer)
{
	void *start = phys_to_virt(MLX5_GET64(resource_dump, request, address)), *end = start;
	const struct qp *qp = xa_load(&qps, MLX5_GET(resource_dump, request, index1));
	u16 type = MLX5_GET(resource_dump, request, segment_type);
	void *command;

	add_segment(&end, INFO, MLX5_ST_SZ_BYTES(resource_dump_info_segment));
	command = add_segment(&end, COMMAND, MLX5_ST_SZ_BYTES(resource_dump_command_segment));
	MLX5_SET(resource_dump_command_segment, command, segment_called, type);
	MLX5_SET(resource_dump_command_segment, command, index1, MLX5_GET(resource_dump, request, index1));
	if (type == MENU)
		add_menu(&end);
	else if (type == QP_SEGMENT && qp && !no_dump)
		add_qp(&end, qp);
	add_segment(&end, TERMINATE, MLX5_ST_SZ_BYTES(resource_dump_terminate_segment));
	MLX5_SET(resource_dump, answer, size, end - start);
}

/* The truth that a scenario compares with: whether a stall can show in host memory. */
static int count_stalled_signaled(char *buffer, const struct kernel_param *param)
{
	static struct work_request request;
	unsigned long qpn;
	struct qp *qp, rest;
	int count = 0;

	mutex_lock(&card_lock);
	xa_for_each(&qps, qpn, qp) {
		if (!qp->has_sq || !is_stalled(qp))
			continue;
		for (rest = *qp; family->has_send(&rest); rest.sq_consumed += request.slots) {
			family->fetch_send(&rest, &request);
			count += request.is_signaled;
		}
	}
	mutex_unlock(&card_lock);
	return sprintf(buffer, "%d\n", count);
}
module_param_call(stalled_signaled, NULL, count_stalled_signaled, NULL, 0400);
MODULE_PARM_DESC(stalled_signaled, "signaled requests that wait in stalled QPs");
