// SPDX-License-Identifier: GPL-2.0
/* What the card says about itself: firmware, limits, port and counters. */
#include <rdma/ib_pma.h>
#include <rdma/ib_smi.h>
#include "hcr.h"

void describe_firmware(u8 *out, u16 major, u16 minor, u16 patch)
{
	PUT16(out, 0x00, 1); /* pages that the host must lend it */
	PUT16(out, 0x02, major);
	PUT16(out, 0x04, patch);
	PUT16(out, 0x06, minor);
	out[0x0f] = 4; /* log of the commands in flight */
	/* The card never reads the register that clears an interrupt. */
	PUT64(out, 0x20, 0xf00d8);
	PUT64(out, 0x30, ERROR_BUFFER);
	PUT32(out, 0x38, ERROR_BUFFER_WORDS);
}

/* Nearly every limit is a logarithm in one byte. */
void describe_limits(u8 *out)
{
	static const u8 limits[] = {
		[0x10] = 14, [0x11] = 14,		/* entries of an SRQ, of a QP */
		[0x13] = 24, [0x15] = 10,		/* QPs, SRQs */
		[0x14] = 4 << 4,			/* reserved SRQs */
		[0x19] = 17, [0x1a] = 7, [0x1b] = 24,	/* entries of a CQ; reserved CQs; CQs */
		[0x1d] = 24, [0x1f] = 6,		/* regions, EQs */
		[0x20] = 4 << 4, [0x22] = 4,		/* reserved page lists and regions */
		[0x29] = 7, [0x2b] = 7,			/* reads in flight, each way */
		[0x35] = 15,				/* acknowledgement delay */
		[0x36] = 4 << 4 | 3,			/* MTU 2048; widths 1x and 4x */
		[0x37] = 4 << 4 | 1,			/* 8 lanes, 1 port */
		[0x38] = 30,				/* message size */
		[0x3b] = 3, [0x3f] = 1,			/* GIDs, P_Keys */
		[0x47] = BIT(6) | 7,			/* SRQs, UD, UC and RC */
		[0x48] = 1 << 4,			/* reserved doorbell pages */
		[0x4b] = PAGE_SHIFT,
		[0x51] = 30, [0x55] = 30,		/* segments of a send, of a receive */
		[0x61] = 5, [0x63] = 13,		/* members of a group, groups */
		[0x64] = 4 << 4, [0x65] = 15,		/* reserved PDs, PDs */
	};
	static const u16 context_sizes[] = { 32, 256, 128, 64, 64, 64, 64, 64, 8, 64 };
	int i;

	memcpy(out, limits, sizeof(limits));
	PUT16(out, 0x52, 1008); /* bytes of a send WQE */
	PUT16(out, 0x56, 512);	/* and of a receive */
	for (i = 0; i < ARRAY_SIZE(context_sizes); i++)
		PUT16(out, 0x80 + 2 * i, context_sizes[i]);
	PUT64(out, 0xa0, BIT_ULL(36)); /* the address space for lent memory */
}

static void describe_port(struct ib_port_info *port)
{
	const u8 active = 4, down = 1, link_up = 5, polling = 2, double_rate = 2;

	port->gid_prefix = cpu_to_be64(GID_PREFIX);
	port->lid = port->sm_lid = cpu_to_be16(1);
	port->local_port_num = 1;
	port->link_width_active = IB_WIDTH_4X;
	port->linkspeed_portstate = the_port->is_up ? active : down;
	port->portphysstate_linkdown = (the_port->is_up ? link_up : polling) << 4;
	port->linkspeedactive_enabled = double_rate << 4;
	port->neighbormtu_mastersmsl = IB_MTU_2048 << 4;
	port->inittypereply_mtucap = IB_MTU_2048;
	port->vlcap_inittype = 4 << 4;
}

static void answer_subnet_management(struct ib_smp *mad)
{
	struct ib_node_info *node = (void *)mad->data;
	int i;

	if (mad->attr_id == IB_SMP_ATTR_PORT_INFO) {
		describe_port((void *)mad->data);
	} else if (mad->attr_id == IB_SMP_ATTR_NODE_INFO) {
		node->num_ports = 1;
		node->sys_guid = node->node_guid = node->port_guid = cpu_to_be64(GUID(1));
		node->device_id = cpu_to_be16(family->device);
	} else if (mad->attr_id == IB_SMP_ATTR_GUID_INFO) {
		for (i = 0; i < 8; i++)
			PUT64(mad->data, 8 * i, GUID(i + 1));
	} else if (mad->attr_id == IB_SMP_ATTR_PKEY_TABLE) {
		PUT16(mad->data, 0, IB_DEFAULT_PKEY_FULL);
	}
}

static void answer_performance_query(struct ib_pma_mad *mad)
{
	struct ib_pma_portcounters *counters = (void *)mad->data;

	if (mad->mad_hdr.attr_id != IB_PMA_PORT_COUNTERS)
		return;
	counters->port_xmit_data = cpu_to_be32(SATURATED(the_port->counted.sent_bytes / 4, 32));
	counters->port_xmit_packets = cpu_to_be32(SATURATED(the_port->counted.sent_packets, 32));
	counters->port_xmit_wait = cpu_to_be32(port_xmit_wait(the_port));
}

/* The port's own agents, which the driver asks by a command. */
void answer_mad(const void *in, void *out)
{
	struct ib_mad_hdr *header = memcpy(out, in, sizeof(*header));

	header->method = IB_MGMT_METHOD_GET_RESP;
	if (header->mgmt_class == IB_MGMT_CLASS_PERF_MGMT)
		answer_performance_query(out);
	else
		answer_subnet_management(out);
}
