// SPDX-License-Identifier: GPL-2.0
/*
 * The packets of mlx5's netdevs, on Ethernet and for enhanced IPoIB, with the offloads that the
 * driver insists on: checksums, TCP segmentation and VLAN tags. The card ignores its steering
 * tables, and strips no tag.
 */
#include <linux/if_vlan.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/tcp.h>
#include <linux/udp.h>
#include <net/ip6_checksum.h>
#include "fabric.h"

/* The segment of a send WQE that asks for offloads. Its last field is a VLAN tag, or the first bytes. */
enum { CHECKSUM_FLAGS = 4, SEGMENT_LIMIT = 6, INLINE_LENGTH = 12, INLINE_BYTES = 14 };
#define WANTS_TRANSPORT_CHECKSUM BIT(7)
#define INSERTS_VLAN BIT(15)

static u8 whole[SZ_128K];

/* One send, which lies in `whole`. */
struct outgoing {
	u32 length, ip_offset, transport_offset;
	u16 segment_limit; /* of a TCP segment's data; 0: the send is one packet */
	u8 protocol;
	bool wants_checksum;
};

static u32 ethernet_header_length(const u8 *frame)
{
	u32 length = ETH_HLEN;

	while (length < ETH_HLEN + 2 * VLAN_HLEN && eth_type_vlan(cpu_to_be16(BE16(frame, length - 2))))
		length += VLAN_HLEN;
	return length;
}

static u32 load_whole(struct qp *qp, struct work_request *request, u8 *offloads)
{
	const int addresses = 2 * ETH_ALEN;
	bool inserts_vlan = BE16(offloads, INLINE_LENGTH) & INSERTS_VLAN;
	u32 length = inserts_vlan ? 0 : BE16(offloads, INLINE_LENGTH) & 0x3ff;
	struct segments data = { offloads + ALIGN(INLINE_BYTES + length, SEGMENT_SIZE), request->wqe + request->size };

	memcpy(whole, offloads + INLINE_BYTES, length);
	length += gather(qp->hca, data, 0, whole + length, sizeof(whole) - VLAN_HLEN - length);
	if (!inserts_vlan || length < addresses)
		return length;
	memmove(whole + addresses + VLAN_HLEN, whole + addresses, length - addresses);
	PUT16(whole, addresses, ETH_P_8021Q);
	PUT16(whole, addresses + 2, BE16(offloads, INLINE_BYTES));
	return length + VLAN_HLEN;
}

/* IPoIB's WQEs have an address and a segment of padding ahead of their offloads. */
static struct outgoing read_send(struct qp *qp, struct work_request *request)
{
	u8 *offloads = request->wqe + SEGMENT_SIZE + (qp->underlay_qpn ? DATAGRAM_HEADER_SIZE + SEGMENT_SIZE : 0);
	struct outgoing send = {
		.length = load_whole(qp, request, offloads),
		.segment_limit = BE16(offloads, SEGMENT_LIMIT),
		.wants_checksum = offloads[CHECKSUM_FLAGS] & WANTS_TRANSPORT_CHECKSUM,
	};
	const struct iphdr *ip;

	send.ip_offset = qp->underlay_qpn ? IPOIB_HEADER_SIZE : ethernet_header_length(whole);
	ip = (void *)(whole + send.ip_offset);
	send.protocol = ip->version == 4 ? ip->protocol : ((const struct ipv6hdr *)ip)->nexthdr;
	send.transport_offset = send.ip_offset + (ip->version == 4 ? 4 * ip->ihl : sizeof(struct ipv6hdr));
	return send;
}

static void write_checksums(const struct outgoing *send, struct packet *packet)
{
	struct iphdr *ip = (void *)(packet->payload + send->ip_offset);
	struct ipv6hdr *ipv6 = (void *)ip;
	u8 *transport = packet->payload + send->transport_offset;
	u32 length = packet->length - send->transport_offset;
	__sum16 *checksum = (void *)(transport + (send->protocol == IPPROTO_TCP ? offsetof(struct tcphdr, check) :
										  offsetof(struct udphdr, check)));
	__wsum sum;

	if ((send->protocol != IPPROTO_TCP && send->protocol != IPPROTO_UDP) || packet->length < send->transport_offset)
		return;
	*checksum = 0;
	sum = csum_partial(transport, length, 0);
	if (ip->version == 4) {
		ip->tot_len = htons(packet->length - send->ip_offset);
		ip->check = 0;
		ip->check = ip_compute_csum(ip, 4 * ip->ihl);
		*checksum = csum_tcpudp_magic(ip->saddr, ip->daddr, length, send->protocol, sum);
	} else {
		ipv6->payload_len = htons(length);
		*checksum = csum_ipv6_magic(&ipv6->saddr, &ipv6->daddr, length, send->protocol, sum);
	}
	if (!*checksum && send->protocol == IPPROTO_UDP)
		*checksum = CSUM_MANGLED_0;
}

/* The packet has a copy of the whole send's headers, and data from this offset on. */
static void make_tcp_segment(const struct outgoing *send, struct packet *packet, u32 offset, bool is_last)
{
	struct iphdr *ip = (void *)(packet->payload + send->ip_offset);
	struct tcphdr *tcp = (void *)(packet->payload + send->transport_offset);

	if (ip->version == 4)
		be16_add_cpu(&ip->id, offset / send->segment_limit);
	be32_add_cpu(&tcp->seq, offset);
	if (!is_last)
		tcp->fin = tcp->psh = 0;
}

static struct packet *start_netdev_packet(const struct qp *sender, const struct work_request *request)
{
	struct packet *packet;

	if (sender->transport == DATAGRAM) {
		packet = start_packet(sender, PACKET_DATAGRAM, &request->to, request->to_qpn);
		packet->opcode = OP_SEND;
		return packet;
	}
	packet = start_frame();
	memcpy(packet->to.mac, whole, ETH_ALEN);
	memcpy(packet->from.mac, whole + ETH_ALEN, ETH_ALEN);
	return packet;
}

void send_frame(struct qp *qp, struct work_request *request)
{
	const struct qp *sender = qp->underlay_qpn ? xa_load(&qp->hca->qps, qp->underlay_qpn) : qp;
	struct outgoing send = read_send(qp, request);
	const struct tcphdr *tcp = (void *)(whole + send.transport_offset);
	u32 headers = send.segment_limit ? send.transport_offset + 4 * tcp->doff : 0;
	u32 limit = send.segment_limit ?: send.length, offset;

	if (!sender || headers + limit > MAX_FRAME)
		return;
	for (offset = 0; headers + offset < send.length; offset += limit) {
		struct packet *packet = start_netdev_packet(sender, request);
		u32 left = send.length - headers - offset;

		packet->length = headers + min(left, limit);
		memcpy(packet->payload, whole, headers);
		memcpy(packet->payload + headers, whole + headers + offset, packet->length - headers);
		if (send.segment_limit)
			make_tcp_segment(&send, packet, offset, left <= limit);
		if (send.wants_checksum)
			write_checksums(&send, packet);
		transmit(sender, packet);
	}
}

/* The first receive queue that has room gets every packet. */
struct qp *ready_netdev_queue(struct port *port)
{
	unsigned long number;
	struct qp *queue;

	xa_for_each_marked(&port->hca->qps, number, queue, NETDEV_RQ)
		if (is_receiving(queue) && has_receive(queue))
			return queue;
	return NULL;
}

/* The driver wants the plain sum of everything from the IP header on. */
__sum16 netdev_checksum(const struct packet *packet, u32 header_length)
{
	if (packet->length < header_length)
		return 0;
	return ~ip_compute_csum(packet->payload + header_length, packet->length - header_length);
}

void take_frame(struct port *port, const struct packet *frame)
{
	struct qp *queue = ready_netdev_queue(port);
	struct receive receive;

	if (!queue)
		return;
	receive = take_receive(queue);
	complete_request(&(struct outcome){
		.qp = queue,
		.opcode = OP_SEND,
		.index = receive.index,
		.length = scatter(port->hca, receive.buffers, 0, frame->payload, frame->length),
		.checksum = netdev_checksum(frame, ethernet_header_length(frame->payload)),
	});
	note_work();
}
