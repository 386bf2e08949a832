// SPDX-License-Identifier: GPL-2.0
/* Finds the queues that have work, and takes each request to its completion. */
#include "vhca.h"

/* How many idle queues one pass looks at, so that a pass costs the same with 10,000 QPs. */
#define SWEEP_BATCH 128

unsigned long executed_wqes;
static unsigned long send_cqes;
module_param_named(wqes, executed_wqes, ulong, 0444);
MODULE_PARM_DESC(wqes, "send WQEs executed or flushed");
module_param_named(cqes, send_cqes, ulong, 0444);
MODULE_PARM_DESC(cqes, "good send CQEs written");

static LIST_HEAD(busy_qps);

static void mark_busy(struct qp *qp)
{
	qp->last_work = jiffies;
	if (list_empty(&qp->busy))
		list_add_tail(&qp->busy, &busy_qps);
}

void set_qp_state(struct qp *qp, int state)
{
	if (state == QP_ERROR && qp->state != state && qp->has_srq)
		raise_event(&(struct event){ .type = EVENT_LAST_WQE, .number = qp->qpn });
	if (state == QP_RESET)
		qp->sq_consumed = qp->rq_consumed = 0;
	qp->state = state;
}

/* Returns false if the wire or the receiver is not ready, so that the request must wait. */
static bool run_send(struct qp *qp)
{
	static struct work_request request;
	struct outcome done = { .qp = qp, .is_send = true, .index = qp->sq_consumed };

	family->fetch_send(qp, &request);
	done.opcode = request.opcode;
	done.syndrome = qp->state == QP_ERROR ? FLUSHED : take_failure(qp);
	if (done.syndrome) {
		complete_request(&done);
		set_qp_state(qp, QP_ERROR);
	} else if (!execute(qp, &request)) {
		return false;
	} else if (request.is_signaled) {
		complete_request(&done);
		send_cqes++;
	}
	qp->sq_consumed += request.slots;
	executed_wqes++;
	return true;
}

bool send_record_is_ahead(const struct qp *qp)
{
	return qp->sq_consumed != (u16)be32_to_cpu(READ_ONCE(*qp->send_record));
}

static bool can_send(const struct qp *qp)
{
	if (!qp->has_sq || !family->has_send(qp))
		return false;
	if (qp->state == QP_ERROR)
		return !hold_flush;
	return qp->state == QP_RTS && !is_stalled(qp);
}

static bool must_flush_receive(const struct qp *qp)
{
	return qp->state == QP_ERROR && !hold_flush && qp->has_rq && has_receive(qp);
}

static bool is_delayed(struct qp *qp)
{
	if (!delay_us || !can_send(qp))
		return false;
	qp->due = qp->due ?: ktime_add_us(ktime_get(), delay_us);
	return ktime_before(ktime_get(), qp->due);
}

static bool run_queue(struct qp *qp)
{
	bool worked = false;

	if (is_delayed(qp))
		return true;
	qp->due = 0;
	while (can_send(qp) && run_send(qp))
		worked = true;
	for (; must_flush_receive(qp); worked = true)
		complete_request(&(struct outcome){
			.qp = qp, .syndrome = FLUSHED, .index = qp->rq_consumed++ });
	return worked;
}

/* Doorbells are plain memory and wake nobody, so idle queues are looked at in turn. */
static void sweep_idle_queues(void)
{
	static unsigned long last_qpn;
	int i;

	for (i = 0; i < SWEEP_BATCH; i++) {
		struct qp *qp = xa_find_after(&qps, &last_qpn, ULONG_MAX, XA_PRESENT);

		if (!qp) {
			last_qpn = 0;
			return;
		}
		if (can_send(qp) || must_flush_receive(qp))
			mark_busy(qp);
	}
}

/* Returns whether any queue moved. */
bool run_queues(void)
{
	struct qp *qp, *next;
	bool worked = false;

	sweep_idle_queues();
	list_for_each_entry_safe(qp, next, &busy_qps, busy) {
		if (run_queue(qp)) {
			mark_busy(qp);
			worked = true;
			cond_resched();
		} else if (time_after(jiffies, qp->last_work + HZ / 20)) {
			list_del_init(&qp->busy);
		}
	}
	return worked;
}
