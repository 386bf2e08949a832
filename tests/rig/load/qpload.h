/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A kernel RDMA consumer whose behaviour is known exactly. Each of its QPs is
 * connected to itself and posts requests of zero length.
 */
#ifndef QPLOAD_H
#define QPLOAD_H

#include <linux/module.h>
#include <rdma/ib_verbs.h>

#define QKEY 0x11111111
#define MAX_SEND_SGE 2

struct completions {
	struct ib_cqe cqe;
	unsigned long all, errors;
};

/* One QP, and its true counts since it was made. */
struct queue {
	struct ib_qp *qp;
	struct ib_cq *send_cq, *recv_cq;
	struct ib_ah *ah; /* only a datagram QP has one */
	struct rdma_ah_attr peer;
	unsigned long posted, signaled, no_room, invalid, refused;
	struct completions sends, recvs;
	unsigned int pump_ms;
	unsigned long next_pump;
};

/* main.c */
extern int depth, port_number;
extern bool sig_all, receives;
extern struct ib_pd *pd;
extern struct ib_srq *srq;
extern struct queue *queues;
extern int queue_count;
extern struct mutex load_lock; /* guards the queues; completions only count */
struct queue *next_selected(struct queue *previous);

#define for_each_selected(queue) \
	for (queue = next_selected(NULL); queue; queue = next_selected(queue))

/* Writing a number to the parameter calls int action(struct queue *, int) on each selected QP. */
#define QUEUE_ACTION(name, action, description) \
	module_param_call(name, run_action, NULL, action, 0200); \
	MODULE_PARM_DESC(name, description)
int run_action(const char *value, const struct kernel_param *param);

/* lifecycle.c */
int make_qp(struct queue *queue);
void destroy_qp(struct queue *queue);
void finish_drain(void);

/* traffic.c */
void start_counting(struct queue *queue);
int post_receives(struct queue *queue);
void post_chain(struct queue *queue, int length);
void stop_traffic(void);

/* counts.c */
void publish_counts(void);
void withdraw_counts(void);

#endif
