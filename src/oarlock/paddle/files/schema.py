"""The protobuf messages of the legacy format, as far as we read them."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# "number name type", with * for a repeated field. Enumerations are read as integers, so that unknown values survive.
_MESSAGES = {
    "Version": "1 version int64",
    "Slot": "1 parameter bytes, 2 arguments bytes*",
    "Scalar": "1 type int32, 2 b bool, 3 i int64, 4 r double",
    "Attr": "1 name bytes, 2 type int32, 3 i int32, 4 f float, 5 s bytes, 6 ints int32*, 7 floats float*,"
    " 8 strings bytes*, 10 b bool, 11 bools bool*, 12 block_idx int32, 13 l int64, 14 blocks_idx int32*,"
    " 15 longs int64*, 16 float64s double*, 17 var_name bytes, 18 vars_name bytes*, 19 float64 double,"
    " 20 scalar Scalar, 21 scalars Scalar*",
    "OpDesc": "1 inputs Slot*, 2 outputs Slot*, 3 type bytes, 4 attrs Attr*",
    "TensorDesc": "1 data_type int32, 2 dims int64*",
    "LodTensorDesc": "1 tensor TensorDesc, 2 lod_level int32",
    "VarType": "1 type int32, 2 selected_rows TensorDesc, 3 lod_tensor LodTensorDesc, 4 tensor_array LodTensorDesc",
    "VarDesc": "1 name bytes, 2 type VarType, 3 persistable bool, 4 need_check_feed bool, 5 is_parameter bool,"
    " 6 stop_gradient bool",
    "BlockDesc": "1 idx int32, 2 parent_idx int32, 3 vars VarDesc*, 4 ops OpDesc*",
    "ProgramDesc": "1 blocks BlockDesc*, 4 version Version",
}


def _build() -> descriptor_pool.DescriptorPool:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="legacy.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field_name, written in map(str.split, fields.split(",")):
            kind = written.rstrip("*")
            label = kinds.LABEL_OPTIONAL if kind == written else kinds.LABEL_REPEATED
            field = message.field.add(name=field_name, number=int(number), label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    # A pool of our own, so that Paddle itself can be imported beside us.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _build()
ProgramDesc: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("ProgramDesc"))
TensorDesc: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("TensorDesc"))
