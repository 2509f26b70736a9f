// Copies new keys and values into their pages. A thread takes one element of one head of one token.
//
// MLX gives a kernel only fresh outputs, so the pages come as inputs and lose their const here. MLX
// cannot see that they change. Whatever reads them next takes `written` as an input, which orders it.
const uint d = thread_position_in_grid.x;
const size_t source = thread_position_in_grid.y;
const size_t target = index[source];
if (d < KEY) *(device T*)&key_pages[target * KEY + d] = keys[source * KEY + d];
if (d < VALUE) *(device T*)&value_pages[target * VALUE + d] = values[source * VALUE + d];
if (d == 0 && source == 0) written[0] = 0;
