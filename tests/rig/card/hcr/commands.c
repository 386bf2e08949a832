// SPDX-License-Identifier: GPL-2.0
/* The command register, and the commands that both families have. */
#include <linux/jhash.h>
#include "hcr.h"

/* In BAR 0. */
#define HCR 0x80680
#define RESET_REQUEST 0xf0010

/* The register's fields, and the bits of its last word. */
enum { ARGUMENT = 0, NUMBER = 8, RESULT = 12, TOKEN = 20, CONTROL = 24, HCR_SIZE = 28 };
enum { TOGGLE = BIT(21), WANTS_EVENT = BIT(22), GO = BIT(23) };

/* A QP's context starts this far into its mailbox. These fields lie alike in both families. */
#define QP_CONTEXT 8
enum { RQ_SHAPE = 9, SQ_SHAPE = 10, PEER_QPN = 20, SEND_CQN = 124, RECV_CQN = 156, SRQN = 172 };

static void store(struct xarray *table, u32 number, void *object)
{
	destroy_object(the_hca, table, number);
	xa_store(table, number, object, GFP_CARD);
}

/* The card knows of a QP only between INIT and RESET. */
static void create_qp(const struct dialect *dialect, u32 qpn, const u8 *context)
{
	const u8 datagram = 3, raw = 7, service = context[1] & 7;
	struct qp *qp = new_qp(the_hca);

	qp->qpn = qpn;
	qp->state = QP_INIT;
	qp->transport = service == raw ? RAW : service == datagram ? DATAGRAM : CONNECTED;
	qp->has_sq = true;
	qp->log_sq = context[SQ_SHAPE] >> 3 & 15;
	qp->sq_stride = SEGMENT_SIZE << (context[SQ_SHAPE] & 7);
	qp->log_rq = context[RQ_SHAPE] >> 3 & 15;
	qp->rq_stride = SEGMENT_SIZE << (context[RQ_SHAPE] & 7);
	qp->send_cqn = BE32(context, SEND_CQN) & INDEX_MASK;
	qp->recv_cqn = BE32(context, RECV_CQN) & INDEX_MASK;
	qp->has_srq = context[SRQN] & 1;
	qp->srqn = BE32(context, SRQN) & INDEX_MASK;
	dialect->map_qp(qp, context);
	store(&the_hca->qps, qpn, qp);
}

static void modify_or_query_qp(const struct dialect *dialect, struct command *command, struct qp *qp)
{
	u8 *answer = command->out + QP_CONTEXT;

	switch (command->opcode) {
	case QP_TO_RTR:
		qp->peer_qpn = BE32(command->in, QP_CONTEXT + PEER_QPN) & INDEX_MASK;
		qp->peer.lid = BE16(command->in, QP_CONTEXT + dialect->peer_lid_offset);
		return set_qp_state(qp, QP_RTR);
	case QP_TO_RTS:
		return set_qp_state(qp, QP_RTS);
	case QP_TO_ERROR:
		return set_qp_state(qp, QP_ERROR);
	case QP_TO_RESET:
		return destroy_object(the_hca, &the_hca->qps, qp->qpn);
	case QUERY_QP:
		answer[0] = qp->state << 4;
		PUT32(answer, PEER_QPN, qp->peer_qpn);
		PUT16(answer, dialect->peer_lid_offset, qp->peer.lid);
	}
}

static void create_or_destroy(const struct dialect *dialect, u16 opcode, u32 number, const u8 *in)
{
	const int log_size = 12;
	struct srq *srq;
	struct eq *eq;
	struct cq *cq;
	struct mr *mr;

	switch (opcode) {
	case CREATE_MR:
		mr = NEW(struct mr);
		mr->start = BE64(in, 16);
		if (!(BE32(in, 0) & BIT(9))) /* not physical */
			dialect->map_mr(mr, in);
		return store(&the_hca->mrs, number, mr);
	case CREATE_EQ:
		eq = NEW(struct eq);
		eq->log_size = in[log_size] & 31;
		dialect->map_eq(eq, in);
		return store(&the_hca->eqs, number, eq);
	case CREATE_CQ:
		cq = new_cq();
		cq->cqn = number;
		cq->log_size = in[log_size] & 31;
		cq->eqn = in[23];
		cq->events = 1; /* both drivers number their first arm 1 */
		dialect->map_cq(cq, in);
		return store(&the_hca->cqs, number, cq);
	case CREATE_SRQ:
		srq = NEW(struct srq);
		dialect->map_srq(srq, in);
		return store(&the_hca->srqs, number, srq);
	case QP_TO_INIT:
		return create_qp(dialect, number, in + QP_CONTEXT);
	case DESTROY_MR:
		return destroy_object(the_hca, &the_hca->mrs, number);
	case DESTROY_EQ:
		return destroy_object(the_hca, &the_hca->eqs, number);
	case DESTROY_CQ:
		return destroy_object(the_hca, &the_hca->cqs, number);
	case DESTROY_SRQ:
		return destroy_object(the_hca, &the_hca->srqs, number);
	}
}

static void route_events(const struct command *command)
{
	struct eq *eq = xa_load(&the_hca->eqs, command->number & INDEX_MASK);

	if (eq && command->number & BIT(31))
		eq->event_types &= ~command->argument;
	else if (eq)
		eq->event_types |= command->argument;
}

/* Any other command succeeds, and answers with zeros. */
static void run_command(const struct dialect *dialect, struct command *command)
{
	u32 number = command->number & INDEX_MASK;
	struct qp *qp = xa_load(&the_hca->qps, number);

	switch (command->opcode) {
	case QUERY_LIMITS:
		describe_limits(command->out);
		break;
	case LEND_MEMORY:
		borrow_memory(command->in, number);
		break;
	case START_ADAPTER:
		the_hca->key_mask = BIT(command->in[0xfb]) - 1;
		break;
	case ROUTE_EVENTS:
		route_events(command);
		break;
	case ANSWER_MAD:
		answer_mad(command->in, command->out);
		break;
	case HASH_GROUP:
		command->result = jhash(command->in, 16, 0) % 256;
		break;
	case READ_GROUP:
		read_group(number, command->out);
		break;
	case WRITE_GROUP:
		write_group(number, command->in);
		break;
	default:
		if (qp)
			modify_or_query_qp(dialect, command, qp);
		create_or_destroy(dialect, command->opcode, number, command->in);
	}
	dialect->finish(command);
}

static void reset_hcr_card(void)
{
	destroy_all_objects(the_hca);
	return_all_memory(the_hca);
	the_hca->faults.health_syndrome = 0;
	memset(the_hca->registers + HCR, 0, HCR_SIZE);
	memset(the_hca->registers + ERROR_BUFFER, 0, ERROR_BUFFER_WORDS * 4);
	PUT32(the_hca->registers, RESET_REQUEST, 0);
}

void leave_hcr_bus(struct hca *hca)
{
	memset(hca->registers + ERROR_BUFFER, 0xff, ERROR_BUFFER_WORDS * 4);
}

/* For these commands the result field is an answer, and holds no mailbox's address. */
static bool answers_in_place(u16 opcode)
{
	const u16 size_lent_memory = 0xffd;

	return opcode == HASH_GROUP || opcode == size_lent_memory;
}

bool run_hcr(const struct dialect *dialect)
{
	const size_t longest_answer = 0x200;
	void *hcr = the_hca->registers + HCR;
	struct command command;
	u32 control, token;
	u64 mailbox;

	if (BE32(the_hca->registers, RESET_REQUEST))
		reset_hcr_card();
	PUT32(the_hca->registers, ERROR_BUFFER, the_hca->faults.health_syndrome);
	control = be32_to_cpu(READ_ONCE(*(__be32 *)(hcr + CONTROL)));
	if (!(control & GO))
		return false;
	smp_rmb();
	token = BE16(hcr, TOKEN);
	mailbox = BE64(hcr, RESULT);
	command = (struct command){
		.opcode = control & 0xfff,
		.variant = control >> 12 & 15,
		.number = BE32(hcr, NUMBER),
		.argument = BE64(hcr, ARGUMENT),
		.in = translate(the_hca, BE64(hcr, ARGUMENT)),
		.out = translate(the_hca, mailbox),
	};
	if (command.out && !answers_in_place(command.opcode))
		memset(command.out, 0, longest_answer);
	the_hca->commands++;
	run_command(dialect, &command);
	PUT64(hcr, RESULT, command.result);
	smp_wmb();
	PUT32(hcr, CONTROL, command.status << 24 | (control & TOGGLE));
	if (control & WANTS_EVENT)
		raise_event(the_hca, &(struct event){ .type = EVENT_COMMAND, .number = token,
						      .status = command.status, .result = command.result });
	return true;
}

void write_hcr_eqe(u8 *eqe, const struct event *event, u8 owner)
{
	memset(eqe, 0, HCR_ENTRY_SIZE - 1);
	eqe[1] = event->type;
	eqe[3] = event->sub_type;
	PUT32(eqe, 4, event->number);
	PUT32(eqe, 12, event->type == EVENT_PORT ? 1 << 28 : event->status);
	PUT64(eqe, 16, event->result);
	smp_wmb();
	eqe[HCR_ENTRY_SIZE - 1] = owner;
}
