// SPDX-License-Identifier: GPL-2.0
/*
 * Moves the data of a card that has no fabric. Every message comes back to the card at once and
 * whole, whatever its address. A request that cannot be delivered waits for ever, so a test can
 * look at a fault for as long as it likes.
 */
#include "vhca.h"

/* The connection manager leaves the RNR timer at its longest. Timeouts of 67 ms are common. */
#define RNR_PAUSE_MS 655
#define ACK_TIMEOUT_MS 67

static u8 message[MAX_MESSAGE];

/* Reads a request's data into the message, from this offset of the message on. */
static u32 load_message(struct qp *qp, struct work_request *request, u32 offset)
{
	u32 length = gather(qp->hca, data_of(qp, request), 0, message + offset, MAX_MESSAGE - offset);

	qp->port->counted.sent_bytes += length;
	return length;
}

static bool deliver(struct qp *to, const struct qp *from, u32 length, u8 opcode, __be32 immediate)
{
	struct receive receive;

	if (!is_receiving(to) || !has_receive(to))
		return false;
	receive = take_receive(to);
	if (opcode != OP_WRITE_IMMEDIATE)
		scatter(to->hca, receive.buffers, 0, message, length);
	complete_request(&(struct outcome){
		.qp = to,
		.opcode = opcode,
		.index = receive.index,
		.length = length,
		.from_qpn = source_qpn(from),
		.from_lid = 1,
		.pkey = to->port->pkeys[0],
		.immediate = immediate,
	});
	return true;
}

/* The payload follows the room for a GRH. A datagram that nobody can receive is dropped, as is every multicast. */
static void deliver_datagram(const struct qp *from, u32 to_qpn, u32 length)
{
	struct qp *to = xa_load(&from->hca->qps, to_qpn == 1 ? from->port->gsi_qpn : to_qpn);

	if (!to || to->transport == CONNECTED)
		return;
	memset(message, 0, GRH_SIZE);
	if (is_subnet_query(to_qpn, message + GRH_SIZE))
		answer_subnet_query(from->port, message + GRH_SIZE);
	deliver(to, from, length + GRH_SIZE, OP_SEND, 0);
}

/* The packet is whole: route headers, transport headers, the payload and a checksum. */
static void send_raw(struct qp *qp, struct work_request *request)
{
	const int local_route = 8, transport = 12 + 8, checksum = 4, is_global = 3;
	u8 *packet = message + GRH_SIZE;
	u32 length = load_message(qp, request, GRH_SIZE);
	u32 routes = local_route + (packet[1] % 4 == is_global ? GRH_SIZE : 0);
	u32 to_qpn = BE32(packet, routes + 4) & INDEX_MASK;

	if (length < routes + transport + checksum)
		return;
	length -= routes + transport + checksum;
	memmove(packet, packet + routes + transport, length);
	deliver_datagram(qp, to_qpn, length);
}

static u32 read_or_write(struct qp *qp, struct work_request *request)
{
	u32 length = load_message(qp, request, 0);

	if (request->opcode == OP_READ) {
		read_region(qp->hca, remote_key(request), remote_address(request), message, length);
		scatter(qp->hca, data_of(qp, request), 0, message, length);
	} else {
		write_region(qp->hca, remote_key(request), remote_address(request), message, length);
	}
	return length;
}

static bool is_retry_due(struct qp *qp, unsigned int pause_ms)
{
	if (qp->next_retry && time_before(jiffies, qp->next_retry))
		return false;
	qp->next_retry = jiffies + msecs_to_jiffies(pause_ms);
	return true;
}

static bool send_to_peer(struct qp *qp, struct work_request *request)
{
	struct qp *to = xa_load(&qp->hca->qps, qp->is_dc ? request->to_qpn : qp->peer_qpn);
	u32 length;

	/* The peer's number may have gone to a stranger. */
	if (!to || (qp->is_dc ? !to->is_dc : to->peer_qpn != qp->qpn))
		return false;
	qp->is_refused = is_receiving(to) && !has_receive(to);
	if (qp->is_refused) {
		if (is_retry_due(qp, RNR_PAUSE_MS)) {
			qp->port->counted.refused++;
			qp->port->counted.rnr_naks++;
		}
		return false;
	}
	length = request->opcode == OP_WRITE_IMMEDIATE ? read_or_write(qp, request) : load_message(qp, request, 0);
	return deliver(to, qp, length, request->opcode, immediate_of(request));
}

static bool send_connected(struct qp *qp, struct work_request *request)
{
	if (!qp->port->is_up || is_silenced(qp->hca, qp->peer.lid)) {
		if (is_retry_due(qp, ACK_TIMEOUT_MS))
			qp->port->counted.ack_timeouts++;
		return false;
	}
	if (request->opcode != OP_WRITE && request->opcode != OP_READ)
		return send_to_peer(qp, request);
	read_or_write(qp, request);
	return true;
}

/* Returns false if the link or the receiver is not ready. A netdev's packets go nowhere. */
bool loop_back(struct qp *qp, struct work_request *request)
{
	if (qp->transport == CONNECTED && !send_connected(qp, request))
		return false;
	if (qp->transport == RAW)
		send_raw(qp, request);
	if (qp->transport == DATAGRAM)
		deliver_datagram(qp, request->to_qpn, load_message(qp, request, GRH_SIZE));
	qp->port->counted.sent_packets++;
	return true;
}
