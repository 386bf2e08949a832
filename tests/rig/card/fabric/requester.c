// SPDX-License-Identifier: GPL-2.0
/*
 * The sending half of a reliable connection. It cuts requests into packets, completes them when they
 * are acknowledged, and goes back to the oldest packet after a NAK or a timeout, until the QP's
 * retries are used up.
 *
 * Every packet has one PSN. A long read is asked for one packet at a time.
 */
#include <linux/random.h>
#include "fabric.h"

#define WINDOW 64 /* packets that may wait for an answer */
#define ENDLESS_RNR_RETRIES 7

static unsigned int timeout_factor = 1;
module_param(timeout_factor, uint, 0644);
MODULE_PARM_DESC(timeout_factor, "fabric: wait this many times the QP's timeout; the specification allows up to 4");

static struct work_request request;

static bool needs_response(u8 opcode)
{
	return opcode == OP_READ || is_atomic(opcode);
}

static bool goes_to_peer(u8 opcode)
{
	return opcode == OP_SEND_INVALIDATE || (opcode >= OP_WRITE && opcode <= OP_SEND_IMMEDIATE) ||
	       needs_response(opcode);
}

static bool awaits_answer(const struct requester *requester)
{
	return requester->unanswered.psn != requester->furthest.psn;
}

static void restore_retries(struct qp *qp)
{
	qp->requester.retries_left = qp->retry_count;
	qp->requester.rnr_retries_left = qp->rnr_retry_count;
}

static void place_cursors(struct qp *qp, u32 psn)
{
	struct requester *requester = &qp->requester;

	requester->unanswered = (struct cursor){ .index = qp->sq_consumed, .first_psn = psn, .psn = psn };
	requester->next = requester->furthest = requester->unanswered;
}

void start_requester(struct qp *qp, u32 psn)
{
	qp->requester = (struct requester){ .connection = get_random_u32() };
	place_cursors(qp, psn);
	restore_retries(qp);
}

static u32 offset_at(const struct qp *qp, const struct cursor *cursor)
{
	return (cursor->psn - cursor->first_psn) * qp->mtu;
}

/* Moves the cursor past one packet of the fetched request. Returns whether that was its last. */
static bool step(const struct qp *qp, struct cursor *cursor)
{
	cursor->psn++;
	if (offset_at(qp, cursor) < length_of(data_of(qp, &request)))
		return false;
	cursor->index += request.slots;
	cursor->first_psn = cursor->psn;
	return true;
}

/* With a timeout of 0 a QP waits for ever. */
static void start_timer(struct qp *qp)
{
	u64 nanoseconds = (4096ULL << qp->ack_timeout) * timeout_factor;

	qp->requester.deadline = qp->ack_timeout ? ktime_add_ns(ktime_get(), nanoseconds) : 0;
}

static void fail_oldest(struct qp *qp, u8 syndrome)
{
	family->fetch_send(qp, qp->sq_consumed, &request);
	finish_send(qp, &request, syndrome);
	note_work();
}

/* Until the oldest packet is answered, only that one is sent again. */
static void go_back(struct requester *requester)
{
	requester->next = requester->unanswered;
	requester->is_retrying = true;
	requester->deadline = 0;
}

static void retry(struct qp *qp)
{
	if (!qp->requester.retries_left) {
		fail_oldest(qp, OUT_OF_RETRIES);
		return;
	}
	qp->requester.retries_left--;
	go_back(&qp->requester);
}

static void check_timer(struct qp *qp)
{
	struct requester *requester = &qp->requester;

	if (!requester->deadline || ktime_before(ktime_get(), requester->deadline))
		return;
	if (requester->is_pausing) {
		requester->is_pausing = false;
		requester->deadline = 0;
		return;
	}
	qp->port->counted.ack_timeouts++;
	qp->is_refused = false;
	retry(qp);
}

static void send_packet(struct qp *qp)
{
	struct requester *requester = &qp->requester;
	struct segments data = data_of(qp, &request);
	struct packet *packet = qp->is_dc ? start_packet(qp, PACKET_REQUEST, &request.to, request.to_qpn) :
					    start_packet(qp, PACKET_REQUEST, &qp->peer, qp->peer_qpn);

	packet->opcode = request.opcode;
	packet->connection = requester->connection;
	packet->psn = requester->next.psn;
	packet->offset = offset_at(qp, &requester->next);
	packet->address = remote_address(&request);
	packet->key = remote_key(&request);
	packet->operand = BE64(request.wqe, 2 * SEGMENT_SIZE);
	packet->compare = BE64(request.wqe, 2 * SEGMENT_SIZE + 8);
	packet->immediate = immediate_of(&request);
	if (needs_response(request.opcode))
		packet->read_length = min_t(u32, length_of(data) - packet->offset, qp->mtu);
	else
		packet->length = gather(qp->hca, data, packet->offset, packet->payload, qp->mtu);
	packet->is_first = !packet->offset;
	packet->is_last = step(qp, &requester->next);
	packet->wants_ack = packet->is_last || requester->is_retrying || packet->psn % (WINDOW / 4) == 0;
	transmit(qp, packet);

	if (psn_distance(requester->next.psn, requester->furthest.psn) > 0)
		requester->furthest = requester->next;
	else
		qp->port->counted.retransmissions++;
	if (!requester->deadline)
		start_timer(qp);
}

static void run_without_peer(struct qp *qp)
{
	u8 syndrome = take_failure(qp);

	if (!syndrome && !run_locally(qp, &request))
		syndrome = BAD_OPERATION;
	finish_send(qp, &request, syndrome);
	place_cursors(qp, qp->requester.unanswered.psn);
}

/* Returns false if the next request must wait, for credits or for the end of those before it. */
static bool run_next(struct qp *qp)
{
	bool is_oldest = qp->requester.next.index == qp->sq_consumed;
	bool stays_here;

	family->fetch_send(qp, qp->requester.next.index, &request);
	stays_here = must_fail(qp) || !goes_to_peer(request.opcode);
	if (!is_oldest && (stays_here || qp->is_dc || request.is_fenced || is_atomic(request.opcode)))
		return false;
	if (stays_here)
		run_without_peer(qp);
	else if (link_of(qp)->no_credits)
		return false;
	else
		send_packet(qp);
	return true;
}

static bool may_send_more(const struct qp *qp)
{
	const struct requester *requester = &qp->requester;
	int window = requester->is_retrying ? 1 : WINDOW;

	return qp->state == QP_RTS && !requester->is_pausing && family->has_send(qp, requester->next.index) &&
	       psn_distance(requester->next.psn, requester->unanswered.psn) < window;
}

/* Returns whether the QP moved. A retry does not count, or a stuck QP would keep the thread busy. */
bool run_requester(struct qp *qp)
{
	bool has_sent = false;

	check_timer(qp);
	while (may_send_more(qp) && run_next(qp))
		has_sent = true;
	return has_sent && !qp->requester.is_retrying;
}

/* The oldest packet, whose request has been fetched, has its answer. */
static void advance(struct qp *qp)
{
	struct requester *requester = &qp->requester;

	if (step(qp, &requester->unanswered))
		finish_send(qp, &request, 0);
	if (psn_distance(requester->next.psn, requester->unanswered.psn) < 0)
		requester->next = requester->unanswered;
	qp->is_refused = requester->is_retrying = requester->is_pausing = false;
	restore_retries(qp);
	requester->deadline = 0;
	if (requester->next.psn != requester->unanswered.psn)
		start_timer(qp);
	note_work();
}

/* Takes the packets before this PSN as received. Returns false at one whose response was lost. */
static bool acknowledge(struct qp *qp, u32 psn)
{
	while (psn_distance(psn, qp->requester.unanswered.psn) > 0) {
		family->fetch_send(qp, qp->sq_consumed, &request);
		if (needs_response(request.opcode))
			return false;
		advance(qp);
	}
	return true;
}

static void take_response(struct qp *qp, const struct packet *response)
{
	struct segments data;

	family->fetch_send(qp, qp->sq_consumed, &request);
	data = data_of(qp, &request);
	/* A real responder cuts a read by its own MTU, and so sends packets of a size that is not expected. */
	if (!needs_response(request.opcode) ||
	    (response->mtu != qp->mtu && length_of(data) > min(response->mtu, qp->mtu))) {
		fail_oldest(qp, BAD_RESPONSE);
		return;
	}
	scatter(qp->hca, data, offset_at(qp, &qp->requester.unanswered), response->payload, response->length);
	advance(qp);
}

/* The timer's values rise from 10 us by turns of a half and a third. Its longest has the code 0. */
static u64 rnr_pause_us(u8 code)
{
	int step_count = code ?: 32;

	if (step_count == 1)
		return 10;
	return (step_count % 2 ? 15ULL : 10ULL) << step_count / 2;
}

static void take_rnr_nak(struct qp *qp, u8 timer)
{
	struct requester *requester = &qp->requester;

	if (requester->is_pausing)
		return;
	qp->port->counted.rnr_naks++;
	if (!requester->rnr_retries_left) {
		fail_oldest(qp, OUT_OF_RNR_RETRIES);
		return;
	}
	if (qp->rnr_retry_count != ENDLESS_RNR_RETRIES)
		requester->rnr_retries_left--;
	/* The peer is alive, so earlier timeouts no longer count against it. */
	requester->retries_left = qp->retry_count;
	go_back(requester);
	qp->is_refused = requester->is_pausing = true;
	requester->deadline = ktime_add_us(ktime_get(), rnr_pause_us(timer));
}

/* The packets that follow a lost one all show the loss, and one retry serves them all. */
static void recover_from_loss(struct qp *qp, unsigned long *counter)
{
	if (qp->requester.is_retrying)
		return;
	++*counter;
	retry(qp);
}

void take_answer(struct qp *qp, const struct packet *answer)
{
	struct requester *requester = &qp->requester;

	if (qp->state != QP_RTS ||
	    psn_distance(answer->psn, requester->unanswered.psn) < 0 ||
	    psn_distance(answer->psn, requester->furthest.psn) > 0)
		return;
	if (!acknowledge(qp, answer->psn)) {
		recover_from_loss(qp, &qp->port->counted.implied_naks);
		return;
	}
	if (!awaits_answer(requester))
		return;
	if (answer->kind == PACKET_RESPONSE)
		take_response(qp, answer);
	else if (answer->kind == PACKET_RNR_NAK)
		take_rnr_nak(qp, answer->code);
	else if (answer->kind == PACKET_SEQUENCE_NAK)
		recover_from_loss(qp, &qp->port->counted.sequence_naks);
	else if (answer->kind == PACKET_FATAL_NAK)
		fail_oldest(qp, answer->code);
}
