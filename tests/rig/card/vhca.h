/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A virtual ConnectX for a QEMU guest, good enough for the stock mlx5_core,
 * mlx5_ib and ib_ipoib to bind to and move data over a one-port loopback fabric.
 *
 * One thread plays firmware and silicon, by polling the command queue and the
 * doorbell records. There is no IOMMU: DMA addresses are physical.
 */
#ifndef VHCA_H
#define VHCA_H

#include <linux/mlx5/cq.h>
#include <linux/mlx5/driver.h>
#include <linux/mlx5/qp.h>
#include <linux/mlx5/vport.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/xarray.h>

#define MAX_MESSAGE SZ_1M
#define LOCAL_LKEY 0x100
#define ENTRY_SIZE 64 /* of a CQE, an EQE and a block of a send WQE */
#define GRH_SIZE 40

/* The port also answers for its peers: GUID n has LID n, and the port itself is number 1. */
#define GUID(n) (0x0002c90300000000ULL + (n))

/* A buffer in host memory, given as a list of pages. */
struct ring {
	u64 *pages;
	int page_shift;
	size_t start;
};

struct eq {
	struct ring ring;
	u64 event_types;
	int log_size, vector;
	u32 produced;
	bool owes_interrupt;
};

struct cq {
	struct ring ring;
	struct list_head unpolled; /* linked while the host has entries to take */
	__be32 *doorbell;
	int cqn, eqn, log_size;
	u32 produced, events;
};

struct srq {
	struct ring ring;
	__be32 *doorbell;
	int stride;
	u16 next, consumed;
};

struct mr {
	u64 start;
	__be64 *pages; /* NULL: addresses are physical */
	int page_shift;
};

/* A QP, or the send queue of a netdev. */
struct qp {
	struct ring ring;
	struct list_head busy; /* linked while it has had work of late */
	unsigned long last_work;
	__be32 *doorbell;
	bool is_netdev, has_sq, has_rq, has_srq;
	int qpn, type, state, peer_qpn, peer_lid, send_cqn, recv_cqn, srqn;
	int log_sq, log_rq, rq_stride, sq_offset;
	u16 sq_consumed, rq_consumed;
};

/* main.c */
extern struct pci_dev *card;
extern struct mlx5_init_seg *init_segment;
extern struct mutex card_lock; /* guards every object of the card */
extern bool devx, enhanced, ethernet;

/* faults.c */
extern bool drop_irq, drop_events, hold_flush, dead, port_up, no_credits;
extern u8 health_syndrome;
extern u32 waited_ticks;
bool is_stalled(const struct qp *qp);
u8 take_failure(const struct qp *qp);

/* objects.c */
extern struct xarray eqs, cqs, qps, srqs, mrs;
void *ring_at(const struct ring *ring, size_t offset);
int create_eq(void *in);
int create_cq(void *in);
int create_qp(void *in);
int create_netdev_sq(void *in);
int create_srq(void *in);
int create_mr(void *in);
int create_stateless(void);
void destroy_object(struct xarray *table, u32 number);
void destroy_stateless(u32 number);
void destroy_all_objects(void);

/* events.c */
void raise_event(u8 type, u8 sub_type, const union ev_data *data);
void raise_qp_event(const struct qp *qp, u8 type);
void write_cqe(int cqn, const void *cqe, u8 opcode);
bool notify_cqs(void);

/* queues.c */
extern unsigned long executed_wqes;
void set_qp_state(struct qp *qp, int state);
bool run_queues(void);

/* fabric.c */
extern unsigned long sent_bytes;
bool has_receive(const struct qp *qp);
bool execute(struct qp *qp, u8 opcode, u8 *wqe, u8 *end);

/* identity.c */
void answer_query(u16 opcode, void *in, void *out);

/* commands.c */
void reset_command_queue(void);
bool run_commands(void);

#endif
