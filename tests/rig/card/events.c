// SPDX-License-Identifier: GPL-2.0
/* What the card tells the host: completions, events and interrupts. */
#include <linux/interrupt.h>
#include "vhca.h"

static LIST_HEAD(unpolled_cqs);
static bool interrupts_owed;

static void interrupt(struct eq *eq)
{
	int irq = pci_irq_vector(card, eq->vector);

	eq->owes_interrupt = false;
	if (irq > 0)
		irq_inject_interrupt(irq);
}

static void tell(struct eq *eq, const struct event *event)
{
	family->write_eqe(eq, event);
	eq->produced++;
	if (drop_irq && event->type == EVENT_COMPLETION)
		eq->owes_interrupt = interrupts_owed = true;
	else
		interrupt(eq);
}

/* Tells the EQ that asked for events of this type, if there is one yet. */
void raise_event(const struct event *event)
{
	unsigned long eqn;
	struct eq *eq;

	xa_for_each(&eqs, eqn, eq)
		if (eq->event_types & BIT_ULL(event->type))
			return tell(eq, event);
}

void complete_request(const struct outcome *done)
{
	const struct qp *qp = done->qp;
	struct cq *cq = xa_load(&cqs, done->is_send ? qp->send_cqn : qp->recv_cqn);

	if (!cq || cq->is_overrun)
		return;
	/* A CQ that has overflowed stays in error, and takes no more entries. */
	if (cq->detects_overrun &&
	    ((cq->produced - be32_to_cpu(READ_ONCE(*cq->polled_record))) & INDEX_MASK) >> cq->log_size) {
		cq->is_overrun = true;
		return raise_event(&(struct event){ .type = EVENT_CQ_ERROR, .number = cq->cqn });
	}
	family->write_cqe(cq, done);
	cq->produced++;
	if (list_empty(&cq->unpolled))
		list_add_tail(&cq->unpolled, &unpolled_cqs);
}

void read_connectx_arm(const struct cq *cq, u32 *event, u32 *reached)
{
	*reached = be32_to_cpu(READ_ONCE(*cq->arm_record));
	*event = *reached >> 28;
}

static bool notify_if_armed(struct cq *cq)
{
	u32 event, reached;
	struct eq *eq;

	family->read_arm(cq, &event, &reached);
	if ((event - cq->events) % 4 || !((cq->produced - reached) & INDEX_MASK))
		return false;
	eq = xa_load(&eqs, cq->eqn);
	if (!eq || drop_events)
		return false;
	cq->events++;
	tell(eq, &(struct event){ .type = EVENT_COMPLETION, .number = cq->cqn });
	return true;
}

static void pay_owed_interrupts(void)
{
	unsigned long eqn;
	struct eq *eq;

	interrupts_owed = false;
	xa_for_each(&eqs, eqn, eq)
		if (eq->owes_interrupt)
			interrupt(eq);
}

/* Returns whether it raised any event. */
bool notify_cqs(void)
{
	struct cq *cq, *next;
	bool raised = false;

	if (interrupts_owed && !drop_irq)
		pay_owed_interrupts();
	list_for_each_entry_safe(cq, next, &unpolled_cqs, unpolled) {
		raised |= notify_if_armed(cq);
		if (!((cq->produced - be32_to_cpu(READ_ONCE(*cq->polled_record))) & INDEX_MASK))
			list_del_init(&cq->unpolled);
	}
	return raised;
}
