// SPDX-License-Identifier: GPL-2.0
/* Buffers that a process registers through DEVX, and then names in place of a list of pages. */
#include "mlx5.h"

#define FIRST_UMEM 0x2000

int create_umem(struct hca *hca, void *in)
{
	void *described = MLX5_ADDR_OF(create_umem_in, in, umem);
	size_t pages = MLX5_GET64(umem, described, num_of_mtt);
	struct umem *umem = kzalloc(struct_size(umem, pages, pages), GFP_CARD);
	u32 number;

	umem->page_shift = MLX5_ADAPTER_PAGE_SHIFT + MLX5_GET(umem, described, log_page_size);
	umem->start = MLX5_GET(umem, described, page_offset);
	memcpy(umem->pages, MLX5_ADDR_OF(umem, described, mtt), pages * sizeof(*umem->pages));
	return xa_alloc(&firmware_of(hca)->umems, &number, umem, XA_LIMIT(FIRST_UMEM, INDEX_MASK), GFP_CARD) ?: number;
}

void destroy_umem(struct hca *hca, u32 number)
{
	kfree(xa_erase(&firmware_of(hca)->umems, number));
}

void destroy_all_umems(struct hca *hca)
{
	unsigned long number;
	struct umem *umem;

	xa_for_each(&firmware_of(hca)->umems, number, umem)
		destroy_umem(hca, number);
}

const struct umem *find_umem(struct hca *hca, u32 number)
{
	return xa_load(&firmware_of(hca)->umems, number);
}

/* A doorbell record's address is an offset if the command names a umem beside it. */
void *find_record(struct hca *hca, u32 number, u64 address)
{
	const struct umem *umem = find_umem(hca, number);
	u64 page;

	if (!umem)
		return host_memory(hca, address);
	address += umem->start;
	page = be64_to_cpu(umem->pages[address >> umem->page_shift]) & PAGE_MASK;
	return host_memory(hca, page + address % BIT(umem->page_shift));
}
