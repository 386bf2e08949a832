// SPDX-License-Identifier: GPL-2.0
/* The objects that the driver creates, by their numbers. */
#include "vhca.h"

void init_objects(struct hca *hca)
{
	struct xarray *tables[] = { &hca->qps, &hca->srqs, &hca->cqs, &hca->eqs, &hca->mrs };
	int i;

	for (i = 0; i < ARRAY_SIZE(tables); i++)
		xa_init_flags(tables[i], XA_FLAGS_ALLOC);
	INIT_LIST_HEAD(&hca->busy_qps);
	INIT_LIST_HEAD(&hca->unpolled_cqs);
	INIT_LIST_HEAD(&hca->group_members);
}

struct cq *new_cq(void)
{
	struct cq *cq = NEW(struct cq);

	INIT_LIST_HEAD(&cq->unpolled);
	return cq;
}

struct qp *new_qp(struct hca *hca)
{
	struct qp *qp = NEW(struct qp);

	qp->hca = hca;
	qp->port = hca->ports;
	INIT_LIST_HEAD(&qp->busy);
	xa_init(&qp->initiators);
	return qp;
}

static void release_qp(struct qp *qp)
{
	struct responder *responder;
	unsigned long initiator;

	list_del(&qp->busy);
	xa_for_each(&qp->initiators, initiator, responder)
		kfree(responder);
	xa_destroy(&qp->initiators);
}

void destroy_object(struct hca *hca, struct xarray *table, u32 number)
{
	void *object = xa_erase(table, number);

	if (!object)
		return;
	if (table == &hca->cqs)
		list_del(&((struct cq *)object)->unpolled);
	if (table == &hca->qps)
		release_qp(object);
	/* Every other kind starts with its ring. */
	if (table == &hca->mrs)
		kfree(((struct mr *)object)->pages);
	else
		kfree(((struct ring *)object)->pages);
	kfree(object);
}

static void remove_member(struct group_member *member)
{
	list_del(&member->link);
	kfree(member);
}

void leave_group(struct hca *hca, const u8 *gid, u32 qpn)
{
	struct group_member *member, *next;

	list_for_each_entry_safe(member, next, &hca->group_members, link)
		if (member->qpn == qpn && !memcmp(member->gid, gid, GID_SIZE))
			remove_member(member);
}

/* A QP that joins a multicast group twice is in it once. */
void join_group(struct hca *hca, const u8 *gid, u32 qpn)
{
	struct group_member *member = NEW(struct group_member);

	leave_group(hca, gid, qpn);
	memcpy(member->gid, gid, GID_SIZE);
	member->qpn = qpn;
	list_add_tail(&member->link, &hca->group_members);
}

void destroy_all_objects(struct hca *hca)
{
	struct xarray *tables[] = { &hca->qps, &hca->srqs, &hca->cqs, &hca->eqs, &hca->mrs };
	struct group_member *member, *next;
	unsigned long number;
	void *object;
	int i;

	for (i = 0; i < ARRAY_SIZE(tables); i++)
		xa_for_each(tables[i], number, object)
			destroy_object(hca, tables[i], number);
	list_for_each_entry_safe(member, next, &hca->group_members, link)
		remove_member(member);
}
