// SPDX-License-Identifier: GPL-2.0
/* The receiving half of a reliable connection. It executes each packet once and in order, and answers. */
#include "fabric.h"

/* A DC initiator has one request under way, and its PSNs go on while it talks to other targets. */
static struct responder *responder_for_initiator(struct qp *target, const struct packet *request)
{
	unsigned long initiator = (unsigned long)request->sender << 24 | request->from.qpn;
	struct responder *responder = xa_load(&target->initiators, initiator);

	if (!responder) {
		responder = NEW(struct responder);
		xa_store(&target->initiators, initiator, responder, GFP_CARD);
	}
	if (request->is_first && (responder->connection != request->connection ||
				  psn_distance(request->psn, responder->expected_psn) > 0)) {
		responder->connection = request->connection;
		responder->expected_psn = request->psn;
	}
	return responder;
}

static void answer(struct qp *qp, const struct packet *request, enum packet_kind kind, u32 psn, u8 code)
{
	struct packet *packet = start_answer(qp, kind, request);

	packet->psn = psn;
	packet->code = code;
	transmit(qp, packet);
}

/* The request breaks the connection at both ends. A DC target goes on serving its other initiators. */
static void reject(struct qp *qp, const struct packet *request, u8 syndrome)
{
	answer(qp, request, PACKET_FATAL_NAK, request->psn, syndrome);
	if (qp->is_dc)
		return;
	set_qp_state(qp, QP_ERROR);
	raise_event(qp->hca, &(struct event){
		.type = syndrome == NO_ACCESS ? EVENT_NO_ACCESS : EVENT_INVALID_REQUEST, .number = qp->qpn });
}

static bool is_send(u8 opcode)
{
	return opcode == OP_SEND || opcode == OP_SEND_IMMEDIATE || opcode == OP_SEND_INVALIDATE;
}

static bool may_access(struct qp *qp, const struct packet *request)
{
	return is_send(request->opcode) ||
	       region_holds(qp->hca, request->key, request->address + request->offset,
			    request->length + request->read_length);
}

/* Every packet of a message but its last must be exactly as long as the MTU. */
static bool fits_mtu(const struct qp *qp, const struct packet *request)
{
	if (request->opcode == OP_READ)
		return true;
	return request->is_last ? request->length <= qp->mtu : request->length == qp->mtu;
}

/* Tells the requester that this packet, new or repeated, has been executed. */
static void confirm(struct qp *qp, const struct responder *responder, const struct packet *request)
{
	struct packet *response;

	if (request->opcode != OP_READ && !is_atomic(request->opcode)) {
		if (request->wants_ack)
			answer(qp, request, PACKET_ACK, request->psn + 1, 0);
		return;
	}
	response = start_answer(qp, PACKET_RESPONSE, request);
	response->psn = request->psn;
	response->mtu = qp->mtu;
	if (request->opcode == OP_READ) {
		response->length = request->read_length;
		read_region(qp->hca, request->key, request->address + request->offset, response->payload,
			    response->length);
	} else {
		response->length = sizeof(responder->atomic_result);
		memcpy(response->payload, &responder->atomic_result, response->length);
	}
	transmit(qp, response);
}

/* The memory and the result are in the host's byte order, as the card's capabilities say. */
static u64 execute_atomic(struct qp *qp, const struct packet *request)
{
	u64 before = 0, after;

	read_region(qp->hca, request->key, request->address, &before, sizeof(before));
	after = request->opcode == OP_FETCH_ADD ? before + request->operand : request->operand;
	if (request->opcode == OP_FETCH_ADD || before == request->compare)
		write_region(qp->hca, request->key, request->address, &after, sizeof(after));
	return before;
}

static void complete_receive(struct qp *qp, struct responder *responder, const struct packet *request, u8 syndrome)
{
	struct outcome done = arrival_of(qp, request);

	done.opcode = request->opcode;
	done.syndrome = syndrome;
	done.index = responder->receive.index;
	done.length = request->offset + request->length;
	responder->has_receive = false;
	complete_request(&done);
}

/* Returns false if the packet is part of a send that is longer than its receive. */
static bool execute(struct qp *qp, struct responder *responder, const struct packet *request)
{
	if (is_send(request->opcode))
		return scatter(qp->hca, responder->receive.buffers, request->offset, request->payload,
			       request->length) == request->length;
	if (is_atomic(request->opcode))
		responder->atomic_result = execute_atomic(qp, request);
	else
		write_region(qp->hca, request->key, request->address + request->offset, request->payload,
			     request->length);
	return true;
}

/* A send takes its receive with its first packet, and a write with immediate data with its last. */
static void take_expected(struct qp *qp, struct responder *responder, const struct packet *request)
{
	bool needs_receive = is_send(request->opcode) || (request->opcode == OP_WRITE_IMMEDIATE && request->is_last);

	if (!fits_mtu(qp, request)) {
		reject(qp, request, INVALID_REQUEST);
		return;
	}
	if (needs_receive && !responder->has_receive) {
		if (!has_receive(qp)) {
			qp->port->counted.refused++;
			responder->has_sent_nak = true;
			answer(qp, request, PACKET_RNR_NAK, request->psn, qp->rnr_timer);
			return;
		}
		responder->receive = take_receive(qp);
		responder->has_receive = true;
	}
	if (!execute(qp, responder, request)) {
		complete_receive(qp, responder, request, TOO_LONG);
		reject(qp, request, INVALID_REQUEST);
		return;
	}
	responder->expected_psn++;
	responder->has_sent_nak = false;
	confirm(qp, responder, request);
	if (needs_receive && request->is_last)
		complete_receive(qp, responder, request, 0);
	note_work();
}

void take_request(struct qp *qp, const struct packet *request)
{
	struct responder *responder = qp->is_dc ? responder_for_initiator(qp, request) : &qp->responder;
	int ahead = psn_distance(request->psn, responder->expected_psn);

	/* The initiator's first packet was lost, so the expected PSN is still that of an earlier one. */
	if (qp->is_dc && responder->connection != request->connection)
		return;
	if (ahead > 0) {
		if (responder->has_sent_nak)
			return;
		qp->port->counted.out_of_sequence++;
		responder->has_sent_nak = true;
		answer(qp, request, PACKET_SEQUENCE_NAK, responder->expected_psn, 0);
	} else if (ahead < 0) {
		qp->port->counted.duplicates++;
		/* The owner of memory that was written may have withdrawn its key since. */
		if (request->opcode != OP_READ || may_access(qp, request))
			confirm(qp, responder, request);
	} else if (!may_access(qp, request)) {
		reject(qp, request, NO_ACCESS);
	} else {
		take_expected(qp, responder, request);
	}
}
