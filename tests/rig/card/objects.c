// SPDX-License-Identifier: GPL-2.0
/* The objects that the driver creates, by their numbers. */
#include "vhca.h"

DEFINE_XARRAY_ALLOC(eqs);
DEFINE_XARRAY_ALLOC(cqs);
DEFINE_XARRAY_ALLOC(qps);
DEFINE_XARRAY_ALLOC(srqs);
DEFINE_XARRAY_ALLOC(mrs);
u32 key_mask = INDEX_MASK;

void ring_init(struct ring *ring, const __be64 *pages, int page_shift, size_t start, size_t bytes)
{
	int i, count = DIV_ROUND_UP(start + bytes, 1UL << page_shift);

	ring->page_shift = page_shift;
	ring->start = start;
	ring->pages = kcalloc(count, sizeof(u64), GFP_CARD);
	for (i = 0; i < count; i++)
		ring->pages[i] = be64_to_cpu(pages[i]) & PAGE_MASK;
}

void *ring_at(const struct ring *ring, size_t offset)
{
	offset += ring->start;
	return phys_to_virt(ring->pages[offset >> ring->page_shift]) +
	       (offset & ((1UL << ring->page_shift) - 1));
}

void *send_wqe_at(const struct qp *qp, u32 index)
{
	return ring_at(&qp->ring, qp->sq_offset + index % BIT(qp->log_sq) * qp->sq_stride);
}

struct mr *find_mr(u32 key)
{
	return xa_load(&mrs, key >> 8 & key_mask);
}

struct cq *new_cq(void)
{
	struct cq *cq = NEW(struct cq);

	INIT_LIST_HEAD(&cq->unpolled);
	return cq;
}

struct qp *new_qp(void)
{
	struct qp *qp = NEW(struct qp);

	INIT_LIST_HEAD(&qp->busy);
	return qp;
}

void destroy_object(struct xarray *table, u32 number)
{
	void *object = xa_erase(table, number);

	if (!object)
		return;
	if (table == &cqs)
		list_del(&((struct cq *)object)->unpolled);
	if (table == &qps)
		list_del(&((struct qp *)object)->busy);
	/* Every other kind starts with its ring. */
	if (table == &mrs)
		kfree(((struct mr *)object)->pages);
	else
		kfree(((struct ring *)object)->pages);
	kfree(object);
}

void destroy_all_objects(void)
{
	struct xarray *tables[] = { &qps, &srqs, &cqs, &eqs, &mrs };
	unsigned long number;
	void *object;
	int i;

	for (i = 0; i < ARRAY_SIZE(tables); i++)
		xa_for_each(tables[i], number, object)
			destroy_object(tables[i], number);
}
