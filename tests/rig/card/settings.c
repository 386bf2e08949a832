// SPDX-License-Identifier: GPL-2.0
/* Leads a module parameter, or a file in sysfs, to the functions and ports that it stands for. */
#include "settings.h"

/* A file that reaches one function, or one of its ports. */
struct setting_file {
	struct kobj_attribute attribute;
	const struct setting *setting;
	struct hca *hca;
	struct port *port; /* NULL: every port of the function */
};

struct directory {
	struct list_head link;
	struct kobject *kobject;
	struct setting_file files[];
};

static LIST_HEAD(directories);

static struct kernel_param field_of(const struct setting *setting, struct hca *hca, struct port *port)
{
	void *owner = setting->is_of_port ? (void *)port : hca;

	return (struct kernel_param){ .arg = owner + setting->offset };
}

static int write_setting(const struct setting *setting, struct hca *hca, struct port *only, const char *value)
{
	int i, err = 0, count = setting->is_of_port && !only ? hca->port_count : 1;

	for (i = 0; i < count && !err; i++) {
		struct kernel_param field = field_of(setting, hca, only ?: &hca->ports[i]);

		err = setting->type->set(value, &field);
	}
	return err;
}

static int read_setting(const struct setting *setting, struct hca *hca, struct port *port, char *buffer)
{
	struct kernel_param field = field_of(setting, hca, port ?: hca->ports);

	return setting->type->get ? setting->type->get(buffer, &field) : -EPERM;
}

static int write_parameter(const char *value, const struct kernel_param *param)
{
	const struct setting *setting = param->arg;
	struct hca *hca;
	int err = 0;

	if (!setting->type->set)
		return -EPERM;
	if (!hcas[0])
		return write_setting(setting, &blueprint, NULL, value);
	for_each_hca(hca)
		err = err ?: write_setting(setting, hca, NULL, value);
	return err;
}

static int read_parameter(char *buffer, const struct kernel_param *param)
{
	return read_setting(param->arg, hcas[0] ?: &blueprint, NULL, buffer);
}

const struct kernel_param_ops setting_ops = { .set = write_parameter, .get = read_parameter };

static ssize_t write_file(struct kobject *kobject, struct kobj_attribute *attribute, const char *value, size_t length)
{
	const struct setting_file *file = container_of(attribute, struct setting_file, attribute);

	return write_setting(file->setting, file->hca, file->port, value) ?: length;
}

static ssize_t read_file(struct kobject *kobject, struct kobj_attribute *attribute, char *buffer)
{
	const struct setting_file *file = container_of(attribute, struct setting_file, attribute);

	return read_setting(file->setting, file->hca, file->port, buffer);
}

/* Returns NULL if it could not make the directory, or one of its files. */
static struct kobject *add_directory(const char *name, struct kobject *parent, struct hca *hca, struct port *port)
{
	struct directory *directory = kzalloc(struct_size(directory, files, THIS_MODULE->num_kp), GFP_CARD);
	int i;

	list_add(&directory->link, &directories);
	directory->kobject = kobject_create_and_add(name, parent);
	for (i = 0; directory->kobject && i < THIS_MODULE->num_kp; i++) {
		const struct kernel_param *param = &THIS_MODULE->kp[i];
		const struct setting *setting = param->arg;
		struct setting_file *file = &directory->files[i];

		if (param->ops != &setting_ops || (port && !setting->is_of_port))
			continue;
		*file = (struct setting_file){ .setting = setting, .hca = hca, .port = port };
		sysfs_attr_init(&file->attribute.attr);
		file->attribute.attr.name = param->name;
		file->attribute.attr.mode = param->perm;
		file->attribute.show = read_file;
		file->attribute.store = write_file;
		if (sysfs_create_file(directory->kobject, &file->attribute.attr))
			return NULL;
	}
	return directory->kobject;
}

int publish_settings(void)
{
	struct hca *hca;
	char name[32];
	int i;

	for_each_hca(hca) {
		struct kobject *function;

		snprintf(name, sizeof(name), "card%d.%d", hca->card, hca->function);
		function = add_directory(name, &THIS_MODULE->mkobj.kobj, hca, NULL);
		if (!function)
			return -ENOMEM;
		for (i = 0; i < hca->port_count; i++) {
			snprintf(name, sizeof(name), "port%d", i + 1);
			if (!add_directory(name, function, hca, &hca->ports[i]))
				return -ENOMEM;
		}
	}
	return 0;
}

void withdraw_settings(void)
{
	struct directory *directory, *next;

	/* The newest comes first, so each port goes before its function. */
	list_for_each_entry_safe(directory, next, &directories, link) {
		kobject_del(directory->kobject);
		kobject_put(directory->kobject);
		list_del(&directory->link);
		kfree(directory);
	}
}
