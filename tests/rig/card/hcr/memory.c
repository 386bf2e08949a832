// SPDX-License-Identifier: GPL-2.0
/* The memory that the host lends, in an address space of the card's own, and the multicast table. */
#include "hcr.h"

#define GROUP_SIZE 1024 /* the larger of the two families' entries */

static DEFINE_XARRAY(frames);
static DEFINE_XARRAY(groups);

/* Each entry is an address of the card's, then one of the host's with the run's order below it. */
void borrow_memory(const u8 *list, int count)
{
	for (; count--; list += 16) {
		u64 page = BE64(list, 0) >> PAGE_SHIFT, host = BE64(list, 8), i;

		for (i = 0; i < BIT(host & 31); i++)
			xa_store(&frames, page + i, xa_mk_value((host >> PAGE_SHIFT) + i), GFP_CARD);
	}
}

void *borrowed(u64 address)
{
	void *frame = xa_load(&frames, address >> PAGE_SHIFT);

	/* The model has misread a context: stop before it writes anywhere. */
	BUG_ON(!frame);
	return host_memory(the_hca, PFN_PHYS(xa_to_value(frame)) + offset_in_page(address));
}

__be64 *copy_page_list(u64 address, size_t count)
{
	__be64 *pages = kcalloc(count, sizeof(*pages), GFP_CARD);
	size_t i;

	for (i = 0; i < count; i++)
		pages[i] = *(__be64 *)borrowed(address + i * sizeof(*pages));
	return pages;
}

/* The drivers keep their hash chains in this table. The card itself drops every multicast. */
void read_group(u32 index, void *entry)
{
	memcpy(entry, xa_load(&groups, index) ?: page_address(ZERO_PAGE(0)), GROUP_SIZE);
}

void write_group(u32 index, const void *entry)
{
	kfree(xa_store(&groups, index, kmemdup(entry, GROUP_SIZE, GFP_CARD), GFP_CARD));
}

void return_all_memory(struct hca *hca)
{
	unsigned long index;
	void *entry;

	xa_for_each(&groups, index, entry)
		kfree(entry);
	xa_destroy(&groups);
	xa_destroy(&frames);
}
