/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A setting is a value that each function, or each port, has for itself.
 *
 * As a module parameter it sets all of them and reads the first. The files in
 * /sys/module/vhca/cardC.F, and in portP below that, reach one function or port.
 */
#ifndef VHCA_SETTINGS_H
#define VHCA_SETTINGS_H

#include "vhca.h"

struct setting {
	const struct kernel_param_ops *type; /* is given the address of one function's or port's field */
	size_t offset;
	bool is_of_port;
};

extern const struct kernel_param_ops setting_ops;

#define SETTING(name, kind, owner, field, of_port, mode, description) \
	static struct setting setting_##name = { &param_ops_##kind, offsetof(struct owner, field), of_port }; \
	module_param_cb(name, &setting_ops, &setting_##name, mode); \
	MODULE_PARM_DESC(name, description)

#define HCA_SETTING(name, kind, field, description) SETTING(name, kind, hca, field, false, 0644, description)
#define PORT_SETTING(name, kind, field, description) SETTING(name, kind, port, field, true, 0644, description)
#define HCA_COUNT(name, field, description) SETTING(name, ulong, hca, field, false, 0444, description)

/* The handler of a write or of a read finds its function with hca_of(). */
#define HCA_HANDLER(name, setter, getter, mode, description) \
	static const struct kernel_param_ops param_ops_##name = { .set = setter, .get = getter }; \
	SETTING(name, name, hca, faults, false, mode, description)

static inline struct hca *hca_of(const struct kernel_param *param)
{
	return container_of((struct faults *)param->arg, struct hca, faults);
}

int publish_settings(void);
void withdraw_settings(void);

#endif
