// SPDX-License-Identifier: GPL-2.0
/* Unreliable datagrams, those of management included. No Q_Key is checked. */
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <net/checksum.h>
#include "fabric.h"

#define MAX_DATAGRAM 4096
#define NEXT_HEADER_IB 0x1b
#define HOP_LIMIT 64
#define TRANSPORT_OVERHEAD (12 + 8 + 4) /* the base header, the datagram's, and the checksum */
#define UDP_HEADER_SIZE 8

void send_datagram(struct qp *qp, struct work_request *request)
{
	struct packet *packet = start_packet(qp, PACKET_DATAGRAM, &request->to, request->to_qpn);

	packet->opcode = request->opcode;
	packet->immediate = immediate_of(request);
	packet->length = gather(qp->hca, data_of(qp, request), 0, packet->payload, MAX_DATAGRAM);
	transmit(qp, packet);
}

/* What a receive's completion says about the sender of this packet. */
struct outcome arrival_of(const struct qp *qp, const struct packet *packet)
{
	return (struct outcome){
		.qp = qp,
		.immediate = packet->immediate,
		.from_qpn = packet->from.qpn,
		.from_lid = packet->from.lid,
		.pkey = packet->pkey,
		.vlan = packet->vlan,
		.network = packet->network,
		.has_grh = packet->has_grh,
	};
}

/* An IPv4 header lies at the end of the room for a GRH. Its addresses end the GIDs. */
static void write_ipv4_header(u8 *room, const struct packet *packet)
{
	struct iphdr header = {
		.version = 4, .ihl = 5, .ttl = HOP_LIMIT, .protocol = IPPROTO_UDP,
		.tot_len = htons(sizeof(header) + UDP_HEADER_SIZE + TRANSPORT_OVERHEAD + packet->length),
	};

	memcpy(&header.saddr, packet->from.gid + 12, sizeof(header.saddr));
	memcpy(&header.daddr, packet->to.gid + 12, sizeof(header.daddr));
	header.check = ip_compute_csum(&header, sizeof(header));
	memcpy(room + GRH_SIZE - sizeof(header), &header, sizeof(header));
}

/* A GRH has the form of an IPv6 header. */
static void write_grh(u8 *room, const struct packet *packet)
{
	bool has_udp = packet->network == NETWORK_IPV6;
	struct ipv6hdr header = {
		.version = 6, .hop_limit = HOP_LIMIT, .nexthdr = has_udp ? IPPROTO_UDP : NEXT_HEADER_IB,
		.payload_len = htons((has_udp ? UDP_HEADER_SIZE : 0) + TRANSPORT_OVERHEAD + packet->length),
	};

	memcpy(&header.saddr, packet->from.gid, GID_SIZE);
	memcpy(&header.daddr, packet->to.gid, GID_SIZE);
	memcpy(room, &header, GRH_SIZE);
}

/* The QP of enhanced IPoIB has no ring, and its datagrams go to a queue of the netdev. */
void take_datagram(struct qp *qp, const struct packet *datagram)
{
	bool is_underlay = !qp->receive_record;
	struct qp *queue = is_underlay ? ready_netdev_queue(qp->port) : qp;
	u8 grh[GRH_SIZE] = {};
	struct receive receive;
	struct outcome done;

	if (!queue || !has_receive(queue)) {
		qp->port->counted.refused++;
		return;
	}
	if (datagram->network == NETWORK_IPV4)
		write_ipv4_header(grh, datagram);
	else if (datagram->has_grh)
		write_grh(grh, datagram);
	receive = take_receive(queue);
	done = arrival_of(queue, datagram);
	done.opcode = datagram->opcode;
	done.index = receive.index;
	done.length = scatter(qp->hca, receive.buffers, 0, grh, GRH_SIZE);
	done.length += scatter(qp->hca, receive.buffers, GRH_SIZE, datagram->payload, datagram->length);
	if (datagram->length && done.length < GRH_SIZE + datagram->length)
		done.syndrome = TOO_LONG;
	if (is_underlay) {
		done.underlay_qpn = qp->qpn;
		done.checksum = netdev_checksum(datagram, IPOIB_HEADER_SIZE);
	}
	complete_request(&done);
	note_work();
}
