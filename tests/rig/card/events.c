// SPDX-License-Identifier: GPL-2.0
/* What the card tells the host: completions, events and interrupts. */
#include <linux/interrupt.h>
#include "vhca.h"

static void interrupt(struct hca *hca, struct eq *eq)
{
	int irq = hca->pci ? pci_irq_vector(hca->pci, eq->vector) : 0;

	eq->owes_interrupt = false;
	if (irq > 0)
		irq_inject_interrupt(irq);
}

static void tell(struct hca *hca, struct eq *eq, const struct event *event)
{
	family->write_eqe(eq, event);
	eq->produced++;
	if (hca->faults.drop_irq && event->type == EVENT_COMPLETION)
		eq->owes_interrupt = hca->owes_interrupts = true;
	else
		interrupt(hca, eq);
}

/* Tells the EQ that asked for events of this type, if there is one yet. */
void raise_event(struct hca *hca, const struct event *event)
{
	unsigned long eqn;
	struct eq *eq;

	xa_for_each(&hca->eqs, eqn, eq) {
		if (eq->event_types & BIT_ULL(event->type)) {
			tell(hca, eq, event);
			return;
		}
	}
}

static u32 unpolled_entries(const struct cq *cq)
{
	return (cq->produced - be32_to_cpu(READ_ONCE(*cq->polled_record))) & INDEX_MASK;
}

static void count_error(const struct outcome *done)
{
	struct port_counters *counted = &done->qp->port->counted;
	unsigned long *errors = done->is_send ? counted->send_errors : counted->receive_errors;

	if (done->syndrome && done->syndrome < ARRAY_SIZE(counted->send_errors))
		errors[done->syndrome]++;
}

void complete_request(const struct outcome *done)
{
	const struct qp *qp = done->qp;
	struct hca *hca = qp->hca;
	struct cq *cq = xa_load(&hca->cqs, done->is_send ? qp->send_cqn : qp->recv_cqn);

	if (!cq || cq->is_overrun)
		return;
	/* A CQ that has overflowed stays in error, and takes no more entries. */
	if (cq->detects_overrun && unpolled_entries(cq) >> cq->log_size) {
		cq->is_overrun = true;
		raise_event(hca, &(struct event){ .type = EVENT_CQ_ERROR, .number = cq->cqn });
		return;
	}
	count_error(done);
	family->write_cqe(cq, done);
	cq->produced++;
	if (list_empty(&cq->unpolled))
		list_add_tail(&cq->unpolled, &hca->unpolled_cqs);
}

void read_connectx_arm(const struct cq *cq, u32 *event, u32 *reached)
{
	*reached = be32_to_cpu(READ_ONCE(*cq->arm_record));
	*event = *reached >> 28;
}

static bool notify_if_armed(struct hca *hca, struct cq *cq)
{
	u32 event, reached;
	struct eq *eq;

	family->read_arm(cq, &event, &reached);
	if ((event - cq->events) % 4 || !((cq->produced - reached) & INDEX_MASK))
		return false;
	eq = xa_load(&hca->eqs, cq->eqn);
	if (!eq || hca->faults.drop_events)
		return false;
	cq->events++;
	tell(hca, eq, &(struct event){ .type = EVENT_COMPLETION, .number = cq->cqn });
	return true;
}

static void pay_owed_interrupts(struct hca *hca)
{
	unsigned long eqn;
	struct eq *eq;

	hca->owes_interrupts = false;
	xa_for_each(&hca->eqs, eqn, eq)
		if (eq->owes_interrupt)
			interrupt(hca, eq);
}

/* Returns whether it raised any event. */
bool notify_cqs(struct hca *hca)
{
	struct cq *cq, *next;
	bool raised = false;

	if (hca->owes_interrupts && !hca->faults.drop_irq)
		pay_owed_interrupts(hca);
	list_for_each_entry_safe(cq, next, &hca->unpolled_cqs, unpolled) {
		raised |= notify_if_armed(hca, cq);
		if (!unpolled_entries(cq))
			list_del_init(&cq->unpolled);
	}
	return raised;
}
