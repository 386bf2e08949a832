// SPDX-License-Identifier: GPL-2.0
/* The resource dump, by which the driver gets a QP's whole context. */
#include "mlx5.h"

#define MENU 0xffff
#define INFO 0xfffe
#define COMMAND 0xfffa
#define TERMINATE 0xfffb
#define QP_SEGMENT 0x1030 /* the firmware's choice: the driver looks it up in the menu */

HCA_SETTING(no_dump, bool, faults.no_dump, "mlx5: dump no QP's context");
HCA_COUNT(dumps, dumps, "mlx5: QP contexts dumped");

/* Appends a segment of zeros under its header. */
static void *add_segment(void **end, u16 type, size_t bytes)
{
	void *segment = *end;

	memset(segment, 0, bytes);
	MLX5_SET(resource_dump_segment_header, segment, length_dw, bytes / 4);
	MLX5_SET(resource_dump_segment_header, segment, segment_type, type);
	*end += bytes;
	return segment;
}

static void add_menu(void **end)
{
	void *menu = add_segment(end, MENU, MLX5_ST_SZ_BYTES(resource_dump_menu_segment) +
					    MLX5_ST_SZ_BYTES(resource_dump_menu_record));
	void *record = MLX5_ADDR_OF(resource_dump_menu_segment, menu, record);

	MLX5_SET(resource_dump_menu_segment, menu, num_of_records, 1);
	MLX5_SET(resource_dump_menu_record, record, segment_type, QP_SEGMENT);
	strscpy(MLX5_ADDR_OF(resource_dump_menu_record, record, segment_name), "PRM_QUERY_QP", 16);
}

static void add_qp(void **end, const struct qp *qp)
{
	void *segment = add_segment(end, QP_SEGMENT, MLX5_ST_SZ_BYTES(resource_dump_resource_segment) +
						     MLX5_ST_SZ_BYTES(query_qp_out));

	MLX5_SET(resource_dump_resource_segment, segment, index1, qp->qpn);
	query_qp(qp, MLX5_ADDR_OF(resource_dump_resource_segment, segment, payload));
	qp->hca->dumps++;
}

/* Fills the driver's page, and answers with how much of it. */
void dump_resource(struct hca *hca, void *request, void *answer)
{
	void *start = host_memory(hca, MLX5_GET64(resource_dump, request, address)), *end = start;
	const struct qp *qp = xa_load(&hca->qps, MLX5_GET(resource_dump, request, index1));
	u16 type = MLX5_GET(resource_dump, request, segment_type);
	void *command;

	add_segment(&end, INFO, MLX5_ST_SZ_BYTES(resource_dump_info_segment));
	command = add_segment(&end, COMMAND, MLX5_ST_SZ_BYTES(resource_dump_command_segment));
	MLX5_SET(resource_dump_command_segment, command, segment_called, type);
	MLX5_SET(resource_dump_command_segment, command, index1, MLX5_GET(resource_dump, request, index1));
	if (type == MENU)
		add_menu(&end);
	else if (type == QP_SEGMENT && qp && !hca->faults.no_dump)
		add_qp(&end, qp);
	add_segment(&end, TERMINATE, MLX5_ST_SZ_BYTES(resource_dump_terminate_segment));
	MLX5_SET(resource_dump, answer, size, end - start);
}
