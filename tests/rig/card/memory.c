// SPDX-License-Identifier: GPL-2.0
/* How a card reaches host memory: by bus address, through a ring, by memory key, and along segments. */
#include <linux/iommu.h>
#include "settings.h"

#define INLINE_DATA BIT(31) /* in a receive, this bit means something that does not matter here */
#define END_OF_LIST_KEY 0x100

HCA_COUNT(dma_faults, dma_faults, "accesses to memory that was not mapped for the card");

/* Returns NULL if there is no memory at this address. The result holds to the end of its page. */
void *translate(const struct hca *hca, u64 bus_address)
{
	phys_addr_t physical = hca->iommu ? iommu_iova_to_phys(hca->iommu, bus_address) : bus_address;

	if (physical < PAGE_SIZE || !pfn_valid(PHYS_PFN(physical)))
		return NULL;
	return phys_to_virt(physical);
}

/* As translate(), but a stray access is counted, and goes to a page where it does no harm. */
void *host_memory(struct hca *hca, u64 bus_address)
{
	static u8 nowhere[2 * PAGE_SIZE];
	void *memory = translate(hca, bus_address);

	if (memory)
		return memory;
	hca->dma_faults++;
	return memset(nowhere, 0, sizeof(nowhere));
}

static void copy_by_address(struct hca *hca, u64 bus_address, u8 *buffer, size_t length, bool to_host)
{
	while (length) {
		size_t piece = min_t(size_t, length, PAGE_SIZE - offset_in_page(bus_address));
		void *memory = host_memory(hca, bus_address);

		memcpy(to_host ? memory : buffer, to_host ? buffer : memory, piece);
		bus_address += piece;
		buffer += piece;
		length -= piece;
	}
}

void read_host_memory(struct hca *hca, u64 bus_address, void *buffer, size_t length)
{
	copy_by_address(hca, bus_address, buffer, length, false);
}

void ring_init(struct hca *hca, struct ring *ring, const __be64 *pages, int page_shift, size_t start, size_t bytes)
{
	int i, count = DIV_ROUND_UP(start + bytes, 1UL << page_shift);

	ring->hca = hca;
	ring->page_shift = page_shift;
	ring->start = start;
	ring->pages = kcalloc(count, sizeof(u64), GFP_CARD);
	for (i = 0; i < count; i++)
		ring->pages[i] = be64_to_cpu(pages[i]) & PAGE_MASK;
}

void *ring_at(const struct ring *ring, size_t offset)
{
	offset += ring->start;
	return host_memory(ring->hca, ring->pages[offset >> ring->page_shift] + offset % BIT(ring->page_shift));
}

struct mr *find_mr(struct hca *hca, u32 key)
{
	return xa_load(&hca->mrs, key >> 8 & hca->key_mask);
}

static u64 offset_in_region(const struct mr *mr, u64 address)
{
	return address - round_down(mr->start, BIT_ULL(mr->page_shift));
}

/* Whether a peer may name this memory. The check is by whole pages, and knows no access rights. */
bool region_holds(struct hca *hca, u32 key, u64 address, u32 length)
{
	const struct mr *mr = find_mr(hca, key);

	if (!length)
		return true;
	if (!mr)
		return false;
	if (!mr->pages)
		return !mr->is_virtual;
	return address >= mr->start && offset_in_region(mr, address + length - 1) >> mr->page_shift < mr->page_count;
}

static void copy_by_key(struct hca *hca, u32 key, u64 address, u8 *buffer, u32 length, bool to_host)
{
	const struct mr *mr = find_mr(hca, key);

	if (!mr || !mr->pages) {
		copy_by_address(hca, address, buffer, length, to_host);
		return;
	}
	while (length) {
		u64 page_size = BIT_ULL(mr->page_shift), offset = offset_in_region(mr, address);
		u64 page = offset >> mr->page_shift, in_page = offset % page_size;
		u32 piece = min_t(u64, length, page_size - in_page);

		if (page >= mr->page_count) {
			hca->dma_faults++;
			return;
		}
		copy_by_address(hca, (be64_to_cpu(mr->pages[page]) & ~7ULL) + in_page, buffer, piece, to_host);
		address += piece;
		buffer += piece;
		length -= piece;
	}
}

void read_region(struct hca *hca, u32 key, u64 address, void *buffer, u32 length)
{
	copy_by_key(hca, key, address, buffer, length, false);
}

void write_region(struct hca *hca, u32 key, u64 address, const void *buffer, u32 length)
{
	copy_by_key(hca, key, address, (void *)buffer, length, true);
}

static bool is_inline(const u8 *segment)
{
	return BE32(segment, 0) & INLINE_DATA;
}

static u32 bytes_in(const u8 *segment)
{
	return is_inline(segment) ? BE32(segment, 0) & 0x3ff : BE32(segment, 0);
}

static u8 *next_segment(u8 *segment)
{
	return segment + (is_inline(segment) ? ALIGN(bytes_in(segment) + 4, SEGMENT_SIZE) : SEGMENT_SIZE);
}

/* The length of a send's data. */
u32 length_of(struct segments segments)
{
	u32 length = 0;
	u8 *segment;

	for (segment = segments.start; segment < segments.end; segment = next_segment(segment))
		length += bytes_in(segment);
	return length;
}

/* Copies a send's data from this offset on, and returns how much there was, up to the limit. */
u32 gather(struct hca *hca, struct segments from, u32 offset, void *buffer, u32 limit)
{
	u32 done = 0;
	u8 *segment;

	for (segment = from.start; segment < from.end && done < limit; segment = next_segment(segment)) {
		u32 skipped = min(offset, bytes_in(segment));
		u32 piece = min(bytes_in(segment) - skipped, limit - done);

		if (is_inline(segment))
			memcpy(buffer + done, segment + 4 + skipped, piece);
		else
			read_region(hca, BE32(segment, 4), BE64(segment, 8) + skipped, buffer + done, piece);
		offset -= skipped;
		done += piece;
	}
	return done;
}

/* Fills the buffers from this offset on, and returns how much found room. */
u32 scatter(struct hca *hca, struct segments to, u32 offset, const void *buffer, u32 length)
{
	u32 done = 0;
	u8 *segment;

	for (segment = to.start; segment < to.end && done < length; segment += SEGMENT_SIZE) {
		u32 room = BE32(segment, 0) & ~INLINE_DATA, key = BE32(segment, 4);
		u32 skipped = min(offset, room), piece = min(room - skipped, length - done);

		if (!room && key == END_OF_LIST_KEY)
			break;
		write_region(hca, key, BE64(segment, 8) + skipped, buffer + done, piece);
		offset -= skipped;
		done += piece;
	}
	return done;
}
