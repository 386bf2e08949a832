// SPDX-License-Identifier: GPL-2.0
/* Making, resetting, draining and destroying a QP. */
#include "qpload.h"

static u8 timeout = 14, retry_count = 7, rnr_retry_count = 6, rnr_timer;
module_param(timeout, byte, 0444);
MODULE_PARM_DESC(timeout, "wait 4.096 us times 2 to this power for an answer; 0: for ever");
module_param(retry_count, byte, 0444);
MODULE_PARM_DESC(retry_count, "how often to try again after that");
module_param(rnr_retry_count, byte, 0444);
MODULE_PARM_DESC(rnr_retry_count, "how often to try again after an RNR NAK; 7: for ever");
module_param(rnr_timer, byte, 0444);
MODULE_PARM_DESC(rnr_timer, "the code of the pause after an RNR NAK; 0: 655 ms");

static int move_to(struct queue *queue, enum ib_qp_state state, int rc_mask, int ud_mask)
{
	struct ib_qp_attr attr = {
		.qp_state = state,
		.port_num = port_number,
		.qkey = QKEY,
		.qp_access_flags = IB_ACCESS_REMOTE_WRITE,
		.path_mtu = IB_MTU_1024,
		.dest_qp_num = queue->qp->qp_num,
		.ah_attr = queue->peer,
		.timeout = timeout,
		.retry_cnt = retry_count,
		.rnr_retry = rnr_retry_count,
		.min_rnr_timer = rnr_timer,
	};

	return ib_modify_qp(queue->qp, &attr, IB_QP_STATE | (queue->ah ? ud_mask : rc_mask));
}

static int connect(struct queue *queue)
{
	const int port = IB_QP_PKEY_INDEX | IB_QP_PORT;
	const int path = IB_QP_AV | IB_QP_PATH_MTU | IB_QP_DEST_QPN | IB_QP_RQ_PSN |
			 IB_QP_MAX_DEST_RD_ATOMIC | IB_QP_MIN_RNR_TIMER;
	const int retries = IB_QP_TIMEOUT | IB_QP_RETRY_CNT | IB_QP_RNR_RETRY | IB_QP_MAX_QP_RD_ATOMIC;

	return move_to(queue, IB_QPS_INIT, port | IB_QP_ACCESS_FLAGS, port | IB_QP_QKEY) ?:
	       move_to(queue, IB_QPS_RTR, path, 0) ?:
	       move_to(queue, IB_QPS_RTS, retries | IB_QP_SQ_PSN, IB_QP_SQ_PSN) ?:
	       post_receives(queue);
}

int make_qp(struct queue *queue)
{
	struct ib_qp_init_attr attr = {
		.send_cq = queue->send_cq,
		.recv_cq = queue->recv_cq,
		.srq = srq,
		.qp_type = queue->ah ? IB_QPT_UD : IB_QPT_RC,
		.sq_sig_type = sig_all ? IB_SIGNAL_ALL_WR : IB_SIGNAL_REQ_WR,
		.cap = { .max_send_wr = depth, .max_send_sge = MAX_SEND_SGE,
			 .max_recv_wr = srq ? 0 : receives ? depth : 1, .max_recv_sge = !srq },
	};
	struct ib_qp *qp = ib_create_qp(pd, &attr);

	if (IS_ERR(qp))
		return PTR_ERR(qp);
	queue->qp = qp;
	start_counting(queue);
	return connect(queue);
}

void destroy_qp(struct queue *queue)
{
	if (queue->qp)
		ib_destroy_qp(xchg(&queue->qp, NULL));
}

/* A drain may never end, so it runs apart, and holds no lock. */
static struct queue *drained;
static bool draining;
module_param(draining, bool, 0444);
MODULE_PARM_DESC(draining, "whether a drain is under way");

static void run_drain(struct work_struct *work)
{
	ib_drain_qp(drained->qp);
	WRITE_ONCE(draining, false);
}
static DECLARE_WORK(drain_work, run_drain);

void finish_drain(void)
{
	flush_work(&drain_work);
}

static int drain(struct queue *queue, int unused)
{
	if (draining)
		return -EBUSY;
	draining = true;
	drained = queue;
	queue_work(system_long_wq, &drain_work);
	return 0;
}
QUEUE_ACTION(drain, drain, "start ib_drain_qp on one QP; its own requests are not counted");

static int flush(struct queue *queue, int unused)
{
	return move_to(queue, IB_QPS_ERR, 0, 0);
}
QUEUE_ACTION(flush, flush, "move to the error state");

static int reset(struct queue *queue, int unused)
{
	return draining ? -EBUSY : move_to(queue, IB_QPS_RESET, 0, 0) ?: connect(queue);
}
QUEUE_ACTION(reset, reset, "move to RESET, and connect again");

static int remake(struct queue *queue, int unused)
{
	if (draining)
		return -EBUSY;
	destroy_qp(queue);
	return make_qp(queue);
}
QUEUE_ACTION(remake, remake, "destroy, and make again with counts of zero");
