/* SPDX-License-Identifier: GPL-2.0 */
/* The front end for mlx5_core and mlx5_ib: a ConnectX-6. */
#ifndef VHCA_MLX5_H
#define VHCA_MLX5_H

#include <linux/mlx5/cq.h>
#include <linux/mlx5/driver.h>
#include <linux/mlx5/qp.h>
#include <linux/mlx5/vport.h>
#include "../vhca.h"

#define LOCAL_LKEY 0x100
#define ENTRY_SIZE 64 /* of a CQE, an EQE and a block of a send WQE */
#define init_segment ((struct mlx5_init_seg *)registers)

struct umem {
	int page_shift;
	size_t start;
	__be64 pages[];
};

/* umems.c */
int create_umem(void *in);
void destroy_umem(u32 number);
void destroy_all_umems(void);
const struct umem *find_umem(u32 number);
void *find_record(u32 number, u64 address);

/* context.c */
void query_qp(const struct qp *qp, void *out);
void dump_resource(void *request, void *answer);

/* objects.c */
int create_eq(void *in);
int create_cq(void *in);
int create_qp(void *in);
int create_dct(void *in);
int create_netdev_sq(void *in);
int create_srq(void *in);
int create_mr(void *in);
int create_stateless(void);
void destroy_stateless(u32 number);
void destroy_all_stateless(void);

/* identity.c */
void answer_query(u16 opcode, void *in, void *out);

/* commands.c */
void reset_command_queue(void);
bool run_commands(void);

#endif
