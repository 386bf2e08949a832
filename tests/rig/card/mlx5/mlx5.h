/* SPDX-License-Identifier: GPL-2.0 */
/* The front end for mlx5_core and mlx5_ib: a ConnectX-6. */
#ifndef VHCA_MLX5_H
#define VHCA_MLX5_H

#include <linux/mlx5/cq.h>
#include <linux/mlx5/driver.h>
#include <linux/mlx5/qp.h>
#include <linux/mlx5/vport.h>
#include "../settings.h"

#define LOCAL_LKEY 0x100
#define ENTRY_SIZE 64 /* of a CQE, an EQE and a block of a send WQE */
#define LOG_COMMAND_SLOTS 5
#define COUNTER_SETS 256

/* What one function's firmware keeps, beside the objects of the core. */
struct mlx5_firmware {
	struct xarray umems;
	struct xarray plain_objects; /* each is one number at most */
	unsigned long first_seen[BIT(LOG_COMMAND_SLOTS)]; /* when each slot's command was, in jiffies */
	unsigned int uars, counter_sets;
	struct port *counted_ports[COUNTER_SETS]; /* whose QPs use each set */
};

static inline struct mlx5_firmware *firmware_of(const struct hca *hca)
{
	return hca->firmware;
}

static inline struct mlx5_init_seg *init_segment(const struct hca *hca)
{
	return hca->registers;
}

/* A context gives an MTU as 1 for 256 bytes, up to 5 for 4096. */
static inline u16 mtu_in_bytes(int code)
{
	return 128 << clamp(code, 1, 5);
}

struct umem {
	int page_shift;
	size_t start;
	__be64 pages[];
};

/* umems.c */
int create_umem(struct hca *hca, void *in);
void destroy_umem(struct hca *hca, u32 number);
void destroy_all_umems(struct hca *hca);
const struct umem *find_umem(struct hca *hca, u32 number);
void *find_record(struct hca *hca, u32 number, u64 address);

/* context.c */
void modify_qp(struct qp *qp, u16 opcode, void *in);
void query_qp(const struct qp *qp, void *out);

/* dump.c */
void dump_resource(struct hca *hca, void *request, void *answer);

/* objects.c */
int create_eq(struct hca *hca, void *in);
int create_cq(struct hca *hca, void *in);
int create_qp(struct hca *hca, void *in);
int create_dct(struct hca *hca, void *in);
int create_netdev_sq(struct hca *hca, void *in);
int create_netdev_rq(struct hca *hca, void *in);
int create_srq(struct hca *hca, void *in);
int create_mr(struct hca *hca, void *in);
int create_plain_object(struct hca *hca, u32 value);
void destroy_plain_object(struct hca *hca, u32 number);

/* capabilities.c */
void query_capabilities(const struct hca *hca, int type, void *cap);

/* ports.c */
void run_port_command(struct hca *hca, u16 opcode, void *in, void *out);

/* counters.c */
void read_port_counters(const struct port *port, int group, void *set);
void run_counter_command(struct hca *hca, u16 opcode, void *in, void *out);

/* commands.c */
void reset_command_queue(struct hca *hca);
bool run_commands(struct hca *hca);

#endif
